"""Byte-level access to POSIX folders, object stores and null://."""
