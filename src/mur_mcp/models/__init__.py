"""Model streams: three wire formats, and never a cut reply that reads as whole."""

from mur_mcp.models.client import Client
from mur_mcp.models.keys import check_key, key_files, key_variables
from mur_mcp.models.messages import (
    ContextOverflow,
    Message,
    ReasoningRefused,
    Reply,
    Request,
    ToolCall,
    ToolSpec,
)
from mur_mcp.models.prices import context_window, describe_rate
from mur_mcp.models.providers import endpoint
from mur_mcp.models.silence import silence_bounds

__all__ = [
    "Client",
    "ContextOverflow",
    "Message",
    "ReasoningRefused",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "check_key",
    "context_window",
    "describe_rate",
    "endpoint",
    "key_files",
    "key_variables",
    "silence_bounds",
]
