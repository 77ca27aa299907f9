# forwards to mur_mcp.sandbox.policy
from mur_mcp.sandbox.policy import *  # noqa: F403
