"""Argument parsing and printing; the work is in raydlio.jobs."""
