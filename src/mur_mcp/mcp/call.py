"""One tool call, and the two forms of its reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, TextContent

from mur_mcp.errors import MurError
from mur_mcp.records.text import REPLY_BYTES, head_within, inert
from mur_mcp.runs.supervisor import Supervisor

MODERN = "2026-07-28"


@dataclass(frozen=True)
class Call:
    """What a tool has to work with."""

    supervisor: Supervisor
    context: Context[Any, Any]
    # Questions that a person has dismissed; they are not put again.
    dismissed: set[str]


def reply(fields: Mapping[str, Any], as_text: Callable[[Mapping[str, Any]], str]) -> CallToolResult:
    text = TextContent(type="text", text=as_text(fields))
    return CallToolResult(content=[text], structured_content=dict(fields))


def failure(error: MurError) -> CallToolResult:
    text = head_within(inert(str(error)), REPLY_BYTES)
    return CallToolResult(content=[TextContent(type="text", text=text)], is_error=True)
