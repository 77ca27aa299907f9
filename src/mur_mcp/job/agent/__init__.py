"""Our own agent: the loop, its tools and its conversation."""
