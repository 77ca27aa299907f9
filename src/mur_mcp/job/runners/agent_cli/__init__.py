"""An agent CLI that runs its own loop, inside the job's sandbox."""

from mur_mcp.job.runners.agent_cli.runner import run_agent_cli

__all__ = ["run_agent_cli"]
