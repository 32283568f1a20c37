"""Workloads, presets, overrides, locations and the forwarded environment."""
