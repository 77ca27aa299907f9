"""Processes, and what the kernel can hold them to: cgroups, rlimits and confinement."""

from mur_mcp.host.cgroups.delegation import sweep_dead_servers
from mur_mcp.host.host import Host, open_host
from mur_mcp.host.identity import process_identity
from mur_mcp.host.process.evidence import Exit
from mur_mcp.host.sandbox.sandbox import Sandbox
from mur_mcp.host.sandbox.spec import SandboxSpec

__all__ = ["Exit", "Host", "Sandbox", "SandboxSpec", "open_host", "process_identity", "sweep_dead_servers"]
