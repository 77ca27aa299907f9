"""The page as an MCP App. Every server imports this file, so the rest of the page is imported on first use.

A server cannot tell a call of the app's from a call of the model's, whatever the host promises. So the app
has the model's authority and no more.
"""

from typing import Any

from mcp.server.apps import APP_MIME_TYPE
from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.types import CallToolResult

from mur_mcp.errors import MurError
from mur_mcp.mcp.call import failure
from mur_mcp.runs.supervisor import Supervisor

APP_URI = "ui://mur-mcp/page.html"
# The `_meta` of a tool whose result the page shows.
SHOWS_PAGE = {"ui": {"resourceUri": APP_URI}}

TOOL = {
    "name": "mur_page",
    "description": "Serves the page that shows a run. Not for models.",
    "inputSchema": {"type": "object", "properties": {"op": {"type": "string"}}, "required": ["op"]},
    "_meta": {"ui": {"visibility": ["app"]}},
}


def document() -> ReadResourceContents:
    from mur_mcp.page.assets import single_document

    return ReadResourceContents(single_document(), APP_MIME_TYPE, {"ui": {"prefersBorder": True}})


async def call(supervisor: Supervisor, arguments: dict[str, Any]) -> CallToolResult:
    from mur_mcp.page.api import serve_request

    try:
        return CallToolResult(content=[], structured_content=await serve_request(supervisor, arguments))
    except MurError as error:
        return failure(error)
