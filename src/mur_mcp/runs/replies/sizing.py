# forwards to mur_mcp.records.text
from mur_mcp.records.text import *  # noqa: F403
