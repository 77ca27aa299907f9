"""YAML in, frozen models out."""
