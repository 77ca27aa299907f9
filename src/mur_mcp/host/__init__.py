"""Processes, and what the kernel can hold them to: cgroups, rlimits and confinement."""

from mur_mcp.host.cgroups.delegation import sweep_dead_servers
from mur_mcp.host.host import Host, open_host
from mur_mcp.host.identity import process_identity
from mur_mcp.host.process.process import Exit, Process
from mur_mcp.host.sandbox.git_folders import git_folders
from mur_mcp.host.sandbox.sandbox import Sandbox
from mur_mcp.host.sandbox.spec import Aftermath, SandboxSpec, View, tmp_layer_files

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
