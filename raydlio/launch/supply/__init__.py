"""Bringing this raydlio, and the libraries that it needs, to Ray nodes that lack them."""

SUPPLY_FOLDER = "raydlio-supply"
"""Holds them, in the folder of Ray's session on each node."""
