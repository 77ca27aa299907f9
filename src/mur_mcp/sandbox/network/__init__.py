"""The ways in and out of a job that has a network of its own: the proxy, and the relay."""
