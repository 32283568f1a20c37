"""The only importer of Ray: clusters, placement, actors and the watchdog."""
