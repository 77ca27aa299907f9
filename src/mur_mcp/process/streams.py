# forwards to mur_mcp.process.process
from mur_mcp.process.process import *  # noqa: F403
