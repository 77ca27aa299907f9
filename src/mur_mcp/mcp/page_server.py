"""`mur-mcp ui`: a server of the page alone, on loopback."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import uvicorn

from mur_mcp.mcp.app import MurServer
from mur_mcp.mcp.lifetime import serve
from mur_mcp.mcp.standing import HttpServer, listen
from mur_mcp.page.launcher import write_launcher
from mur_mcp.page.web import WebPage

_HOSTS = ("127.0.0.1:*", "localhost:*")


def serve_page(port: int, announce: Callable[[str, Path], None]) -> NoReturn:
    """`announce` is given the page's address, and the file that leads a browser there."""
    listener = listen("127.0.0.1", port)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def transport(server: MurServer) -> None:
        page = WebPage(server.supervisor, _HOSTS)
        url = page.url(f"http://127.0.0.1:{listener.getsockname()[1]}")
        config = uvicorn.Config(page, log_config=None, ws="none", lifespan="off", interface="asgi3")
        announce(url, write_launcher(server.supervisor.store.home, url, standing=False))
        await HttpServer(config).serve([listener])

    serve((), transport)
