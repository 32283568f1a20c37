"""Pure functions of records: outages, limits, warnings and comparisons."""
