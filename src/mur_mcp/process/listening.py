# forwards to mur_mcp.process.inspection
from mur_mcp.process.inspection import *  # noqa: F403
