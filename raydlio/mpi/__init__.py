"""The MPI launcher: `cli` reads its flags, `driver` places and follows the ranks, `host` runs them,
and `pmi` serves the MPI library.
"""
