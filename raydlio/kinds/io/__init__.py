"""The storage's own ceiling: reads, writes and metadata at full speed, on every client."""
