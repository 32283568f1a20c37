"""A storage benchmark for ML."""
