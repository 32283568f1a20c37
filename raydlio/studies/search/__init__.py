"""`find-max` and `--sweep`: trials of one kind, one after another on one cluster."""
