# forwards to mur_mcp.models.providers
from mur_mcp.models.providers import *  # noqa: F403
