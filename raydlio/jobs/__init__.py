"""The Python API: one function a verb."""
