"""The barrier: a tree over persistent sockets, on the standard library alone."""
