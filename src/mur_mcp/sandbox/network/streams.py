"""TCP connections that hold one chunk at a time, and the copying between two of them."""

import errno
import os
import socket
import struct
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import anyio
from aiohappyeyeballs import start_connection
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

CHUNK_BYTES = 256 << 10
BROKEN = (OSError, anyio.BrokenResourceError)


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
