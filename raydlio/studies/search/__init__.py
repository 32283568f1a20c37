"""`find-max` and `--sweep`: series of short trials."""
