"""Opens the ways across the edge of a job's own network: the proxy outward, and published ports inward."""

import socket
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from functools import partial

import anyio
from anyio.lowlevel import current_token

from mur_mcp.process.inspection import connects_from
from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.network.proxy import serve_proxy
from mur_mcp.sandbox.network.streams import TcpStream, both_ways, connect, copy, serve

# Runs a service in the background until the job ends.
Background = Callable[[Callable[[], Awaitable[object]]], None]

_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


async def start_proxy(
    confinement: Confinement,
    allow: tuple[str, ...],
    on_denied: Callable[[str], None],
    background: Background,
    members: Callable[[], Collection[int]] | None,
) -> int | None:
    """Returns its port, if the job needs one. Where jobs share a loopback, it serves only `members`."""
    if not (listener := await confinement.proxy_listener()):
        return None
    accepts = (lambda port: connects_from(members(), port)) if members else None
    background(partial(serve_proxy, listener, allow, on_denied, accepts))
    return int(listener.getsockname()[1])


async def publish(confinement: Confinement, port: int, background: Background) -> str | None:
    """A URL on the host's loopback for a port on the job's own. None if the job has the host's."""
    if not (sample := await confinement.private_socket(socket.AF_INET)):
        return None
    sample.close()
    listener = socket.create_server(("127.0.0.1", 0))
    background(partial(relay, listener, partial(_dial_inward, confinement, port)))
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def _dial_inward(confinement: Confinement, port: int) -> TcpStream:
    """A server on `localhost` may have taken either address."""
    for family, address in _LOOPBACKS.items():
        with suppress(OSError):
            return await connect([address], port, await confinement.private_socket(family))
    raise ConnectionRefusedError(f"nothing listens on the job's port {port}")


async def relay(listener: socket.socket, dial: Callable[[], Coroutine[None, None, TcpStream]]) -> None:
    """Runs until cancelled, then closes the listener. `dial` runs in the caller's event loop."""
    dial_from_thread = partial(anyio.from_thread.run, dial, token=current_token())

    async def carry(client: TcpStream) -> None:
        async with await anyio.to_thread.run_sync(dial_from_thread) as service:
            await both_ways(client, partial(copy, client, service), partial(copy, service, client))

    await serve(listener, carry)
