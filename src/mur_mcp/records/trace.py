# forwards to mur_mcp.records.folder
from mur_mcp.records.folder import *  # noqa: F403
