"""Cgroups: finding one that we may divide, and a scope in it for each job.

A server owns one tree, which `delegation` finds a place for and `scopes` divides. It writes only in cgroups
that it made or that were delegated to it alone, and the fork server removes the tree when the server dies.
"""
