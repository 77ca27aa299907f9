"""Cgroups: finding one that we may divide, and a scope in it for each job."""
