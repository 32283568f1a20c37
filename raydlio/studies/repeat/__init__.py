"""`--repeat`: the same job several times, for a mean and its interval."""
