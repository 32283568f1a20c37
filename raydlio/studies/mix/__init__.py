"""`mix`: what jobs on one storage do to each other."""
