"""Running other programs on the hosts."""
