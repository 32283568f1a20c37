"""Terminal output and result files."""
