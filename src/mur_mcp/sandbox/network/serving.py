"""Accepts connections on a thread of their own, so that no status call queues behind a download."""

import logging
import resource
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache

import anyio
from anyio.from_thread import BlockingPortal
from anyio.lowlevel import checkpoint

from mur_mcp.sandbox.network.streams import BROKEN, TcpStream

MOST_CONNECTIONS = 128
MOST_CONNECTIONS_IN_ALL = 1024
_RETRY_SECS = 0.1

log = logging.getLogger(__name__)

Handler = Callable[[TcpStream], Awaitable[None]]

# The connections of all jobs. Only the network thread touches it.
_open: set[TcpStream] = set()


async def serve(listener: socket.socket, handle: Handler, busy: bytes = b"") -> None:
    """Runs until cancelled, then closes the listener. A connection past the limit gets `busy`."""
    try:
        # Most jobs never connect, and cost no more than this.
        await anyio.wait_readable(listener)
    except BaseException:
        listener.close()
        raise
    with anyio.CancelScope(shield=True):
        portal = _network_thread()
        task = await anyio.to_thread.run_sync(
            lambda: portal.result().start_task_soon(_accept, listener, handle, busy)
        )
    try:
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(task.cancel)


@cache
def _network_thread() -> Future[BlockingPortal]:
    """The way into the one event loop that carries every job's connections."""
    started: Future[BlockingPortal] = Future()

    async def run() -> None:
        async with BlockingPortal() as portal:
            started.set_result(portal)
            await portal.sleep_until_stopped()

    threading.Thread(target=anyio.run, args=(run,), name="network", daemon=True).start()
    return started


async def _accept(listener: socket.socket, handle: Handler, busy: bytes) -> None:
    # Each takes two descriptors, and three quarters of the server's are left to its other work.
    most_in_all = min(MOST_CONNECTIONS_IN_ALL, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
    own: set[TcpStream] = set()

    async def attend(client: TcpStream) -> None:
        try:
            with client.socket, suppress(*BROKEN, anyio.EndOfStream):
                await handle(client)
        except Exception:
            log.exception("a job's connection failed")
        finally:
            own.remove(client)
            _open.remove(client)

    with listener:
        listener.setblocking(False)
        listener.listen(MOST_CONNECTIONS_IN_ALL)
        async with anyio.create_task_group() as tasks:
            while True:
                client = await _next_client(listener)
                if len(own) < MOST_CONNECTIONS and len(_open) < most_in_all:
                    own.add(client)
                    _open.add(client)
                    tasks.start_soon(attend, client)
                else:
                    with client.socket, suppress(OSError):
                        client.socket.send(busy)


async def _next_client(listener: socket.socket) -> TcpStream:
    while True:
        await checkpoint()
        try:
            return TcpStream(listener.accept()[0])
        except BlockingIOError:
            await anyio.wait_readable(listener)
        except OSError:  # out of descriptors, or the client has left
            await anyio.sleep(_RETRY_SECS)
