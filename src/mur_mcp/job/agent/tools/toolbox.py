# forwards to mur_mcp.job.agent.toolbox
from mur_mcp.job.agent.toolbox import *  # noqa: F403
