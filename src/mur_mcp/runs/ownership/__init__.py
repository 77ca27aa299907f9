"""Which process owns a run, whether it is alive, and how others reach it."""
