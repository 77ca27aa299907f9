# forwards to mur_mcp.job.artifacts
from mur_mcp.job.artifacts import *  # noqa: F403
