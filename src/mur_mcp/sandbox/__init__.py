"""What a job's processes may touch, and the kernel mechanisms that hold them to it.

A `Host` makes a `Sandbox` from a `SandboxSpec`. The spec becomes a `Policy`, which one back end enforces.
The package owns cgroups, namespaces and package caches. It reads the user's files, and never writes them.
"""
