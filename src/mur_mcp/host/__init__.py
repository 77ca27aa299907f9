"""Processes, cgroups and confinement."""
