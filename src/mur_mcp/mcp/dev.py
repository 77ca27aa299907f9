"""For `mcp dev` and `mcp run`, which want a server object and call its `run`."""

from typing import Any

from mcp.server import MCPServer

from mur_mcp.mcp.lifetime import serve


class _Launcher(MCPServer[Any]):
    def run(self, *_: Any, **__: Any) -> None:
        serve()


mcp = _Launcher("mur-mcp", log_level=None)
