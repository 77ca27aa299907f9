# forwards to mur_mcp.runs.replies.status
from mur_mcp.runs.replies.status import *  # noqa: F403
