"""Carries connections from the host's loopback to a port on a job's own."""

import socket
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from anyio.lowlevel import current_token

from mur_mcp.sandbox.network.serving import serve
from mur_mcp.sandbox.network.streams import Connection, both_ways, copy


async def relay(listener: socket.socket, connect: Callable[[], Awaitable[socket.socket]]) -> None:
    """Runs until cancelled, then closes the listener. `connect` runs in the caller's event loop."""
    callers_loop = current_token()

    async def connected() -> Connection:
        return Connection(await connect())

    async def carry(client: Connection) -> None:
        service = await anyio.to_thread.run_sync(lambda: anyio.from_thread.run(connected, token=callers_loop))
        async with service:
            await both_ways(client, partial(copy, client, service), partial(copy, service, client))

    await serve(listener, carry)
