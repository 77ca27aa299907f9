"""The only way out for a job whose network is a list of hosts."""

import os
import socket
from collections.abc import Callable

from mur_mcp.sandbox.network.routes import Resolver, Router, system_resolver
from mur_mcp.sandbox.network.serving import MOST_CONNECTIONS, serve
from mur_mcp.sandbox.network.streams import Connection

MOST_DENIED_HOSTS = 32
_BUSY = (
    b"HTTP/1.1 503 Service Unavailable (mur-mcp proxy: too many connections; a job may have %d at once)\r\n"
    b"Retry-After: 1\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % MOST_CONNECTIONS
)


async def serve_proxy(
    listener: socket.socket,
    allow: tuple[str, ...],
    on_denied: Callable[[str], None],
    accepts: Callable[[int], bool] | None = None,
    resolve: Resolver = system_resolver,
) -> None:
    """Runs until cancelled, then closes the listener. The three callables run on the network thread.

    `on_denied` gets each refused `host:port` once. `accepts` says whether a client's port is this job's.
    """
    router, denied = Router(allow, resolve, os.environ), set[str]()

    def record(entry: str) -> None:
        if entry not in denied and len(denied) < MOST_DENIED_HOSTS:
            denied.add(entry)
            on_denied(entry)

    async def handle(client: Connection) -> None:
        from mur_mcp.sandbox.network.exchange import Exchange

        if not accepts or accepts(client.socket.getpeername()[1]):
            await Exchange(client, router, resolve, record).run()

    await serve(listener, handle, _BUSY)
