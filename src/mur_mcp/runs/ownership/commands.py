# forwards to mur_mcp.runs.ownership.owners
from mur_mcp.runs.ownership.owners import *  # noqa: F403
