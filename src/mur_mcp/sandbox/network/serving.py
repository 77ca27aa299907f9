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

from mur_mcp.sandbox.network.streams import BROKEN, Connection

MOST_CONNECTIONS = 128
MOST_CONNECTIONS_IN_ALL = 1024
_RETRY_SECS = 0.1

log = logging.getLogger(__name__)

Handler = Callable[[Connection], Awaitable[None]]


async def serve(listener: socket.socket, handle: Handler, busy: bytes = b"") -> None:
    """Runs until cancelled, then closes the listener. A connection past the limit gets `busy`."""
    try:
        # Most jobs never connect, and cost no more than this.
        await anyio.wait_readable(listener)
    except BaseException:
        listener.close()
        raise
    with anyio.CancelScope(shield=True):
        thread = _thread()
        task = await anyio.to_thread.run_sync(thread.start, listener, handle, busy)
    try:
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(task.cancel)


class _NetworkThread:
    """The one event loop that carries every job's connections."""

    def __init__(self) -> None:
        self._portal: Future[BlockingPortal] = Future()
        self._open: set[Connection] = set()
        threading.Thread(target=anyio.run, args=(self._run,), name="network", daemon=True).start()

    def start(self, listener: socket.socket, handle: Handler, busy: bytes) -> Future[None]:
        return self._portal.result().start_task_soon(self._accept, listener, handle, busy)

    async def _run(self) -> None:
        async with BlockingPortal() as portal:
            self._portal.set_result(portal)
            await portal.sleep_until_stopped()

    async def _accept(self, listener: socket.socket, handle: Handler, busy: bytes) -> None:
        # Each takes two descriptors, and three quarters of the server's are left to its other work.
        most_in_all = min(MOST_CONNECTIONS_IN_ALL, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        own: set[Connection] = set()
        with listener:
            listener.setblocking(False)
            listener.listen(MOST_CONNECTIONS_IN_ALL)
            async with anyio.create_task_group() as tasks:
                while True:
                    client = await _next_client(listener)
                    if len(own) < MOST_CONNECTIONS and len(self._open) < most_in_all:
                        own.add(client)
                        self._open.add(client)
                        tasks.start_soon(self._handle, handle, client, own)
                    else:
                        with client.socket, suppress(OSError):
                            client.socket.send(busy)

    async def _handle(self, handle: Handler, client: Connection, own: set[Connection]) -> None:
        try:
            with client.socket, suppress(*BROKEN, anyio.EndOfStream):
                await handle(client)
        except Exception:
            log.exception("a job's connection failed")
        finally:
            own.remove(client)
            self._open.remove(client)


@cache
def _thread() -> _NetworkThread:
    return _NetworkThread()


async def _next_client(listener: socket.socket) -> Connection:
    while True:
        await checkpoint()
        try:
            return Connection(listener.accept()[0])
        except BlockingIOError:
            await anyio.wait_readable(listener)
        except OSError:  # out of descriptors, or the client has left
            await anyio.sleep(_RETRY_SECS)
