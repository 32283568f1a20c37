"""Raw records, and the figures computed from them after a run."""
