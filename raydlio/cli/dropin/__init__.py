"""The spellings of mlpstorage and DLIO, translated to raydlio's jobs."""
