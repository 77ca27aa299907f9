# forwards to mur_mcp.job.commands
from mur_mcp.job.commands import *  # noqa: F403
