# forwards to mur_mcp.runs.planning.planner
from mur_mcp.runs.planning.planner import *  # noqa: F403
