"""What a job's processes may touch, and the kernel mechanisms that hold them to it.

A `Host` makes a `Sandbox` from a `SandboxSpec`. The spec becomes a `Policy`, which one back end enforces.
The package owns cgroups, namespaces and package caches. It reads the user's files, and never writes them.
"""

from pathlib import Path

from mur_mcp.config.cwd import git_folders
from mur_mcp.process.identity import process_identity
from mur_mcp.process.process import Exit, Process
from mur_mcp.sandbox.cgroups.delegation import sweep_dead_servers
from mur_mcp.sandbox.host import Host, open_host
from mur_mcp.sandbox.sandbox import Sandbox
from mur_mcp.sandbox.spec import Aftermath, Bind, Overlay, SandboxSpec, tmp_layer_files


class View(Overlay):
    """Until the callers pass `Bind` and `Overlay`."""

    def __new__(cls, at: Path, source: Path, upper: Path | None = None):  # type: ignore[no-untyped-def]
        return Overlay(at, source, upper) if upper else Bind(at, source)

    def __init__(self, at: Path, source: Path, upper: Path | None = None) -> None: ...


__all__ = [
    "Aftermath",
    "Exit",
    "Host",
    "Process",
    "Sandbox",
    "SandboxSpec",
    "View",
    "git_folders",
    "open_host",
    "process_identity",
    "sweep_dead_servers",
    "tmp_layer_files",
]
