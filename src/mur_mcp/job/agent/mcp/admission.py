# forwards to mur_mcp.job.agent.mcp_admission
from mur_mcp.job.agent.mcp_admission import *  # noqa: F403
