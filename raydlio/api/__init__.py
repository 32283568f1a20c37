"""The typed Python API: the functions that serve any kind, and those that name one."""
