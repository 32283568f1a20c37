"""What an MPI library needs of its host: PMI-1, PMIx, and interfaces that reach its peers."""
