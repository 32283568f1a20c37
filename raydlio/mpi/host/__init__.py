"""The host side of `raydlio mpirun` and `raydlio exec`: child processes and their streams."""
