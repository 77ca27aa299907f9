"""Talking to models, in three wire formats, so that a cut reply never reads as whole.

`client.ModelChain` is the way in. The package owns connections and keys, and writes no file.
"""

# These go once their importers name the modules.
from mur_mcp.models.client import ModelClient as Client
from mur_mcp.models.exchange import silence_bounds
from mur_mcp.models.keys import check_key, key_files, key_variables
from mur_mcp.models.messages import Message
from mur_mcp.models.messages import ModelRequest as Request
from mur_mcp.models.prices import describe_rate
from mur_mcp.models.providers import endpoint

__all__ = [
    "Client",
    "Message",
    "Request",
    "check_key",
    "describe_rate",
    "endpoint",
    "key_files",
    "key_variables",
    "silence_bounds",
]
