"""Processes, and what the kernel can hold them to: cgroups, rlimits and confinement."""

from mur_mcp.process.identity import process_identity
from mur_mcp.process.process import Exit, Process
from mur_mcp.sandbox.cgroups.delegation import sweep_dead_servers
from mur_mcp.sandbox.git_folders import git_folders
from mur_mcp.sandbox.host import Host, open_host
from mur_mcp.sandbox.sandbox import Sandbox
from mur_mcp.sandbox.spec import Aftermath, SandboxSpec, View, tmp_layer_files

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
