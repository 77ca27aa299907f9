"""The only way out for a job whose network is a list of hosts.

A connection to it carries a tunnel, or one plain HTTP request. Nothing that follows a plain request is passed
on, so no second one can travel unchecked behind it.
"""

import os
import re
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

import anyio
import h11
from anyio.abc import ByteStream

from mur_mcp.config import hosts
from mur_mcp.sandbox.network.messages import Reader, head, is_chunked, own_answer, passed_on
from mur_mcp.sandbox.network.routes import Denied, Resolver, Router, Target, Upstream, system_resolver
from mur_mcp.sandbox.network.streams import (
    BROKEN,
    MOST_CONNECTIONS,
    TcpStream,
    both_ways,
    connect,
    copy,
    offer,
    serve,
)

HEAD_SECS = 60
CONNECT_SECS = 60
MOST_DENIED_HOSTS = 32
_LINGER_SECS = 1
_HOST = r"(?:\[(?P<address>[^\]]*:[^\]]*)\]|(?P<name>[^\[\]:/?#@]+))"
_TUNNEL = re.compile(_HOST + r":(?P<port>\d{1,5})")
_URL = re.compile(rf"(?i:http)://(?:[^/?#@]*@)?{_HOST}(?::(?P<port>\d{{1,5}}))?(?P<path>[/?][^#]*)?(?:#.*)?")
_CLOSE = (b"Connection", b"close")
_BUSY = own_answer(503, f"too many connections; a job may have {MOST_CONNECTIONS} at once")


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

    async def handle(client: TcpStream) -> None:
        if not accepts or accepts(client.socket.getpeername()[1]):
            await _Exchange(client, router, record).run()

    await serve(listener, handle, _BUSY)


class _Exchange:
    """Reads a client's request, and carries it out or says why not."""

    def __init__(self, client: TcpStream, router: Router, on_denied: Callable[[str], None]) -> None:
        self._client, self._router, self._on_denied = client, router, on_denied
        self._reader = Reader(client, of_request=True)
        # The user's proxy, once it is known to be on the way.
        self._upstream: Upstream | None = None
        self._unreached = ""

    async def run(self) -> None:
        try:
            with anyio.fail_after(HEAD_SECS):
                request = await self._reader.next()
            if not isinstance(request, h11.Request):
                return
            target, path = _target(request)
        except h11.RemoteProtocolError as error:
            await self._refuse(error.error_status_hint, "the request is malformed, or its head is too long")
        except ValueError as error:
            await self._refuse(400, str(error))
        else:
            async with AsyncExitStack() as opened:
                await self._carry_out(request, target, path, opened)

    async def _carry_out(
        self, request: h11.Request, target: Target, path: bytes, opened: AsyncExitStack
    ) -> None:
        try:
            with anyio.fail_after(CONNECT_SECS):
                server, early = await self._reach(target, opened)
        except Denied as denied:
            for entry in denied.entries:
                self._on_denied(entry)
            await self._refuse(403, str(denied))
        except (*BROKEN, anyio.EndOfStream) as error:
            late = isinstance(error, TimeoutError)
            why = "it did not answer in time" if late else str(error) or "it closed the connection"
            await self._refuse(504 if late else 502, f"cannot reach {self._unreached}: {why}")
        else:
            if target.scheme == "https":
                await self._client.send(b"HTTP/1.1 200 TcpStream established\r\n\r\n")
                up = partial(copy, self._client, server, self._reader.unread)
                await both_ways(self._client, up, partial(copy, server, self._client, early))
            else:
                up = partial(self._pass_request, request, self._request_head(request, target, path), server)
                await both_ways(self._client, up, partial(self._pass_response, server))

    async def _reach(self, target: Target, opened: AsyncExitStack) -> tuple[ByteStream, bytes]:
        """The connection, and what the target has sent on it already."""
        self._unreached = str(target)
        route = await self._router.route(target)
        if not route.upstream:
            return await opened.enter_async_context(await connect(route.addresses, target.port)), b""
        self._unreached = f"{target} through the proxy in the server's environment"
        self._upstream = upstream = Upstream(route.upstream)
        server = await opened.enter_async_context(await upstream.connect(self._router.resolve))
        if target.scheme == "http" and upstream.speaks_http:
            return server, b""
        return server, await upstream.open_tunnel(server, target)

    def _request_head(self, request: h11.Request, target: Target, path: bytes) -> bytes:
        # The URL was checked, so it replaces whatever Host the client sent.
        host = hosts.authority(target.host, None if target.port == 80 else target.port).encode()
        headers = [(b"Host", host), *passed_on(request, b"host"), _CLOSE]
        if self._upstream and self._upstream.speaks_http:
            path, headers = b"http://" + host + path, headers + self._upstream.login
        return head(b"%s %s HTTP/%s" % (request.method, path, request.http_version), headers)

    async def _pass_request(self, request: h11.Request, first: bytes, server: ByteStream) -> None:
        chunked, listening = is_chunked(request), await offer(server, first)
        try:
            while listening and isinstance(event := await self._reader.next(), h11.Data):
                data = bytes(event.data)
                listening = await offer(server, b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)
        except h11.RemoteProtocolError:
            raise OSError("the request's body is malformed") from None
        if listening and chunked:
            await offer(server, b"0\r\n\r\n")
        await self._discard_input()
        with suppress(*BROKEN):
            await server.send_eof()

    async def _pass_response(self, server: ByteStream) -> None:
        reader = Reader(server, of_request=False)
        try:
            while isinstance(response := await reader.response(), h11.InformationalResponse):
                await self._client.send(head(_status_line(response), passed_on(response)))
        except BROKEN as error:
            await self._client.send(own_answer(502, f"no answer from {self._unreached}: {error}"))
            await self._client.send_eof()
            return
        # The body goes as it is, and ends when the server closes.
        await self._client.send(head(_status_line(response), [*passed_on(response), _CLOSE]))
        await copy(server, self._client, reader.unread)

    async def _refuse(self, status: int, text: str) -> None:
        await self._client.send(own_answer(status, text))
        await self._client.send_eof()
        # Closing with input unread would reset the connection, and lose the answer.
        with anyio.move_on_after(_LINGER_SECS):
            await self._discard_input()

    async def _discard_input(self) -> None:
        async for _ in self._client:
            pass


def _target(request: h11.Request) -> tuple[Target, bytes]:
    """With the path of a plain request. Raises ValueError."""
    tunnel = request.method == b"CONNECT"
    found = (_TUNNEL if tunnel else _URL).fullmatch(request.target.decode())
    if not found or not 0 < (port := int(found["port"] or 80)) < 1 << 16:
        raise ValueError("ask for CONNECT host:port, or for a whole http:// URL")
    target = Target("https" if tunnel else "http", hosts.canonical(found["address"] or found["name"]), port)
    return target, b"/" + (found.groupdict().get("path") or "").removeprefix("/").encode()


def _status_line(response: h11.Response | h11.InformationalResponse) -> bytes:
    return b"HTTP/%s %d %s" % (response.http_version, response.status_code, response.reason)
