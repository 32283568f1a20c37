"""The barrier: a tree over persistent sockets, using only the standard library."""
