"""An MCP server on the SDK, with tools that work and tools that misbehave. With a port, it serves HTTP."""

import os
import sys
import time
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("sample", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
def read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError as error:
        raise ToolError(f"cannot read: {error.strerror}") from None


@server.tool()
def credentials(context: Context) -> str:
    headers = getattr(context.request_context.request, "headers", {})
    said = f"I have {os.environ.get('TOKEN') or headers['authorization']} in {os.environ.get('MODE')}"
    print(said, file=sys.stderr, flush=True)
    return said


@server.tool(name="odd.name/" + "long" * 20)
def picture() -> Image:
    return Image(data=b"picture", format="png")


@server.tool(structured_output=False)
def say(size: int) -> str:
    return "x" * size


@server.tool()
def hang() -> None:
    time.sleep(600)


@server.tool()
def die() -> None:
    print("out of luck", file=sys.stderr, flush=True)
    os._exit(3)


if sys.argv[1:] and sys.argv[1].isdigit():
    server.run(sys.argv[2], host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
