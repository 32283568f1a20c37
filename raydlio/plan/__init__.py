"""Pure arithmetic, with no Ray and no I/O: hosts, steps, shards and sizes."""
