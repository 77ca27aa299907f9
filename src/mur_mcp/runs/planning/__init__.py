"""A request becomes a checked graph of jobs."""
