# forwards to mur_mcp.config.yaml_file
from mur_mcp.config.yaml_file import *  # noqa: F403
