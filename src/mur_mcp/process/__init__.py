"""Starting processes, carrying their streams, and stopping them."""
