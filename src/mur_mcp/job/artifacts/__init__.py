"""A capsule's components and native tools, at work in its session."""

from mur_mcp.job.artifacts.hooks import admit_hooks, fire_hooks
from mur_mcp.job.artifacts.script import run_script
from mur_mcp.job.artifacts.tools import artifact_tools, run_tool

__all__ = ["admit_hooks", "artifact_tools", "fire_hooks", "run_script", "run_tool"]
