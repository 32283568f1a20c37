"""The command lines of Open MPI's and Hydra's launchers: `mpirun`, `mpiexec` and `exec`."""
