# forwards to mur_mcp.runs.store.records
from mur_mcp.runs.store.records import *  # noqa: F403
