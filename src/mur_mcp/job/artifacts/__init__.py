"""A capsule's components and native tools, at work in its job. They get no more than its sandbox grants."""

from mur_mcp.job.artifacts.hooks import admit_hooks, fire_hooks
from mur_mcp.job.artifacts.script import run_script
from mur_mcp.job.artifacts.tools import run_tool

__all__ = ["admit_hooks", "fire_hooks", "run_script", "run_tool"]
