"""How to write each file format, and where its samples lie."""
