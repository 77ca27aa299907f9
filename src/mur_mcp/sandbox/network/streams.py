"""TCP connections that hold one chunk at a time: accepting them, making them, and copying between two.

Every job's connections run on one thread of their own, so that no status call queues behind a download.
"""

import errno
import logging
import os
import resource
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

import anyio
from aiohappyeyeballs import start_connection
from anyio.abc import ByteStream, TaskGroup
from anyio.from_thread import BlockingPortal
from anyio.lowlevel import checkpoint

CHUNK_BYTES = 256 << 10
BROKEN = (OSError, anyio.BrokenResourceError)
MOST_CONNECTIONS = 128
MOST_CONNECTIONS_IN_ALL = 1024
_RETRY_SECS = 0.1

log = logging.getLogger(__name__)


class TcpStream(ByteStream):
    """Reads only when asked. anyio's accepted streams read ahead, without a bound, until they first wait."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        connected.setblocking(False)
        with suppress(OSError):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        await checkpoint()
        while True:
            try:
                data = self.socket.recv(max_bytes)
            except BlockingIOError:
                await anyio.wait_readable(self.socket)
                continue
            if not data:
                raise anyio.EndOfStream
            return data

    async def send(self, item: bytes) -> None:
        rest = memoryview(item)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self.socket)

    async def send_eof(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.socket.close()

    def reset_on_close(self) -> None:
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


Handler = Callable[[TcpStream], Awaitable[None]]

# The connections of all jobs. Only the network thread touches it.
_open: set[TcpStream] = set()
# That thread's own task group, which no job ends.
_lasting: list[TaskGroup] = []


async def serve(
    listener: socket.socket, handle: Handler, busy: bytes = b"", *, lasting: bool = False
) -> None:
    """Runs until cancelled, then closes the listener, and its connections unless they are `lasting`.

    A connection past the limit gets `busy`.
    """
    try:
        # Most jobs never connect, and cost no more than this.
        await anyio.wait_readable(listener)
    except BaseException:
        listener.close()
        raise
    with anyio.CancelScope(shield=True):
        portal = _network_thread()
        task = await anyio.to_thread.run_sync(
            lambda: portal.result().start_task_soon(_accept, listener, handle, busy, lasting)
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
        async with BlockingPortal() as portal, anyio.create_task_group() as tasks:
            _lasting.append(tasks)
            started.set_result(portal)
            await portal.sleep_until_stopped()

    threading.Thread(target=anyio.run, args=(run,), name="network", daemon=True).start()
    return started


async def _accept(listener: socket.socket, handle: Handler, busy: bytes, lasting: bool) -> None:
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
                    (_lasting[0] if lasting else tasks).start_soon(attend, client)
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


async def connect(addresses: Sequence[str], port: int, using: socket.socket | None = None) -> TcpStream:
    """To the first that answers. One that is silent, as over a broken IPv6 route, holds up no other."""
    if not addresses:
        raise OSError("it has no address")
    found = [
        (socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))
        for address in addresses
    ]
    factory = (lambda _: using) if using else None
    try:
        return TcpStream(await start_connection(found, happy_eyeballs_delay=0.25, socket_factory=factory))
    except OSError as error:  # asyncio's own text leaves out the cause
        raise OSError(error.errno, os.strerror(error.errno or errno.EHOSTUNREACH)) from None


async def copy(source: ByteStream, sink: ByteStream, first: bytes = b"") -> None:
    """Raises if the source breaks. A sink that stops listening may still have an answer to give."""
    chunk = first
    while await offer(sink, chunk):
        del chunk  # an idle connection holds nothing
        try:
            chunk = await source.receive(CHUNK_BYTES)
        except anyio.EndOfStream:
            with suppress(*BROKEN):
                await sink.send_eof()
            return


async def offer(sink: ByteStream, data: bytes) -> bool:
    """Whether it was taken."""
    try:
        if data:
            await sink.send(data)
    except BROKEN:
        return False
    return True


async def both_ways(client: TcpStream, *directions: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """If either breaks, the client is reset, so that a cut download cannot pass for a whole one."""
    try:
        async with anyio.create_task_group() as tasks:
            for direction in directions:
                tasks.start_soon(direction)
    # TLS, to the user's proxy, cannot be closed one way alone.
    except* (*BROKEN, NotImplementedError):
        client.reset_on_close()
