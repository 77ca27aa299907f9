"""Benchmarks and the soak. They drive real servers over stdio."""
