"""Model streams."""
