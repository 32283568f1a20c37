"""`size`: from results of one storage system to what a larger job needs."""
