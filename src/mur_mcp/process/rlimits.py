# forwards to mur_mcp.process.kernel
from mur_mcp.process.kernel import *  # noqa: F403
