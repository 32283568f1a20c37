"""Bringing this raydlio, and the libraries that it needs, to Ray nodes that lack them."""
