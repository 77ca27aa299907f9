"""Each run is driven by one process, its owner. This is how others know that it is alive, and reach it."""
