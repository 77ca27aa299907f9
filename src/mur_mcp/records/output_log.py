# forwards to mur_mcp.records.logs
from mur_mcp.records.logs import *  # noqa: F403
