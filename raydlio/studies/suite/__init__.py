"""`suite`: several benchmarks, sized to a budget, that evaluate one storage system."""
