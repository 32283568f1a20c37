"""Runs of runs: search, sweep, repeat, mix and suite. One runner runs them all."""
