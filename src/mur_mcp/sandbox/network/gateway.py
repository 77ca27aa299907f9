"""A job's way to one service with a secret that it cannot read.

The job speaks plain HTTP to a port on loopback, with a stand-in where the secret would be. The gateway puts
the secret into the headers, speaks TLS to the one origin that it was made for, and takes the secret out of
the reply. Nothing in a request chooses where it goes, and no redirect is followed.
"""

import os
import re
import socket
import ssl
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from urllib.parse import urlsplit

import anyio
import h11
import httpx2
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint
from anyio.streams.tls import TLSStream

from mur_mcp.config import hosts
from mur_mcp.event_loop import Inbox
from mur_mcp.sandbox.network.messages import (
    BUSY,
    Headers,
    Reader,
    Refused,
    linger,
    own_answer,
    passed_on,
    refuse,
)
from mur_mcp.sandbox.network.passage import Passage, Watch
from mur_mcp.sandbox.network.routes import Router, Target, Way
from mur_mcp.sandbox.network.scrubbing import Inflater, Swap
from mur_mcp.sandbox.network.streams import BROKEN, TcpStream, offer, serve

_MOST_IDLE = 2
# Longer than this, a router on the way may have forgotten the connection without a word.
_IDLE_SECS = 30
# A client may close its sending side and still wait for the answer.
_HALF_CLOSED_SECS = 2
# Each would let a reply carry the secret in a form that is not recognised: packed, recoded or in pieces.
_DISGUISES = (b"accept-encoding", b"accept-charset", b"range", b"if-range")
# A local model's made-up key, such as `ollama`, is an ordinary word in its replies.
_SHORTEST_MODEL_KEY = 16
_FAILURES = (*BROKEN, h11.ProtocolError, zlib.error)


class Gateway:
    """One origin, and the secrets that belong to it, by their stand-ins.

    `watch` is called on the job's event loop for each request, and may replace `secrets` before it sends one.
    `environment` names the user's proxy and certificates. With a `router`, the origin must pass its list.
    `headers` are set on every request. With `key_headers`, in lower case, secrets go into those alone.
    """

    def __init__(
        self,
        url: str,
        secrets: Mapping[str, str] | None = None,
        watch: Watch | None = None,
        *,
        environment: Mapping[str, str] = os.environ,
        router: Router | None = None,
        headers: Mapping[str, str] | None = None,
        key_headers: Collection[str] | None = None,
    ) -> None:
        self.origin, self.secrets = origin_of(url), secrets or {}
        self.host = self.origin.host_header
        self.router = router or Router(None, environment=environment)
        self.headers = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        self.key_headers = key_headers
        self._watch, self._environment = watch, environment
        self._arrivals: Inbox[tuple[str, str, Inbox[Passage | None]]] | None = None
        self._idle: list[tuple[Way, float]] = []
        self._ended = False
        # Where the job finds it, once it is served.
        self.address = ""

    async def serve(self, listener: socket.socket, accepts: Callable[[socket.socket], bool]) -> None:
        """Runs until cancelled, then closes the listener. `accepts` says whether a client is this job's."""
        self.address = f"http://127.0.0.1:{listener.getsockname()[1]}"

        async def handle(client: TcpStream) -> None:
            if accepts(client.socket):
                await self.carry(client, Reader(client))
            else:
                await refuse(client, Refused(403, "this gateway is another job's"))

        async def attend(watch: Watch, passage: Passage) -> None:
            try:
                await watch(passage)
            finally:
                passage.release()

        self._arrivals = Inbox()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(serve, listener, handle, BUSY)
                while self._watch:
                    tasks.start_soon(attend, self._watch, Passage(*await self._arrivals.get()))
        finally:
            self._ended = True
            for way, _ in list(self._idle):
                way.socket.close()

    async def carry(self, client: TcpStream, reader: Reader, request: h11.Request | None = None) -> None:
        """Passes on one request, which the proxy may have begun to read."""
        try:
            if request := request or await reader.request():
                await self._carry(client, reader, request)
        except Refused as refused:
            await refuse(client, refused)

    async def _carry(self, client: TcpStream, reader: Reader, request: h11.Request) -> None:
        path = _path_of(request)
        if not (self._watch and self._arrivals):
            return await _Trip(self, client, reader, request, None).run(path)
        orders = Inbox[Passage | None]()
        self._arrivals.post((request.method.decode(), path.decode(), orders))
        if not ((passage := await orders.get()) and passage.sent):
            raise Refused(403, passage.refusal if passage else "this request was cut off")
        try:
            async with anyio.create_task_group() as tasks:

                async def cut_when_told() -> None:
                    await orders.get()
                    client.reset_on_close()
                    tasks.cancel_scope.cancel()

                tasks.start_soon(cut_when_told)
                await _Trip(self, client, reader, request, passage).run(path)
                tasks.cancel_scope.cancel()
        finally:
            passage.arrived(httpx2.ReadError("the connection closed before the reply had ended"))
        return None

    async def way(self) -> Way:
        """A connection to the origin: one that an earlier request left open, or a new one. Raises Refused."""
        while self._idle:
            way, since = self._idle.pop()
            if anyio.current_time() < since + _IDLE_SECS and _is_quiet(way.socket):
                return way
            way.socket.close()
        return await self.router.reach(self.origin, self._secured if self.origin.scheme == "https" else None)

    def keep(self, way: Way) -> None:
        """Takes back a connection, so that the next request needs no handshake."""
        if len(self._idle) < _MOST_IDLE and not self._ended:
            self._idle.append((way, anyio.current_time()))
        else:
            way.socket.close()

    async def _secured(self, stream: ByteStream) -> ByteStream:
        trusted = map(self._environment.get, ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"))
        context = await anyio.to_thread.run_sync(_tls_context, *trusted)
        # HTTP's own framing shows a cut, and many servers close with no TLS farewell.
        return await TLSStream.wrap(
            stream, hostname=self.origin.host, ssl_context=context, standard_compatible=False
        )


class _Trip:
    """One request on its way to the origin, and its reply on the way back."""

    def __init__(
        self,
        gateway: Gateway,
        client: TcpStream,
        reader: Reader,
        request: h11.Request,
        passage: Passage | None,
    ) -> None:
        self._gateway, self._client, self._reader, self._request = gateway, client, reader, request
        self._passage, self._secrets = passage, gateway.secrets
        self._swap = Swap(self._secrets)
        self._answering = False

    async def run(self, path: bytes) -> None:
        try:
            way = await self._gateway.way()
        except Refused as refused:
            self._copy(httpx2.ConnectError(str(refused)))
            await refuse(self._client, refused)
            return
        origin = Reader(way.stream, h11.CLIENT)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._pass_request, way, origin, path, tasks.cancel_scope)
                await self._pass_reply(origin)
                tasks.cancel_scope.cancel()
        finally:
            if origin.parser.our_state is origin.parser.their_state is h11.DONE and not origin.unread:
                self._gateway.keep(way)
            else:
                way.socket.close()
        if self._reader.parser.their_state is h11.SEND_BODY:
            await linger(self._client)

    async def _pass_request(self, way: Way, origin: Reader, path: bytes, trip: anyio.CancelScope) -> None:
        parser, headers = self._reader.parser, self._request_headers()
        if way.proxy_login is not None:
            path, headers = b"http://%s%s" % (self._gateway.host.encode(), path), headers + way.proxy_login
        try:
            if parser.they_are_waiting_for_100_continue:
                await self._client.send(
                    self._reader.framed(h11.InformationalResponse(status_code=100, headers=[]))
                )
            event: h11.Event = h11.Request(method=self._request.method, target=path, headers=headers)
            # An origin that stops listening may still have an answer to give.
            while await offer(way.stream, origin.framed(event)) and not isinstance(event, h11.EndOfMessage):
                part = await self._reader.next()
                event = part if isinstance(part, h11.Data) else h11.EndOfMessage()
                if self._passage and isinstance(part, h11.Data):
                    self._passage.uploaded(part.data)
            async for _ in self._client:
                pass
            await anyio.sleep(_HALF_CLOSED_SECS)
        except _FAILURES:
            pass
        if self._passage:
            self._passage.abandoned = True
        self._client.reset_on_close()
        trip.cancel()

    def _request_headers(self) -> Headers:
        dropped = (b"host", b"expect", b"http2-settings", *(_DISGUISES if self._secrets else ()))
        only, added = self._gateway.key_headers, self._gateway.headers
        headers = [
            (name, self._swap.revealed(value) if only is None or name.lower().decode() in only else value)
            for name, value in passed_on(self._request, *dropped, *(name.lower() for name, _ in added))
            + added
        ]
        plain = [(b"Accept-Encoding", b"identity")] if self._secrets else []
        return [(b"Host", self._gateway.host.encode()), *headers, *plain]

    async def _pass_reply(self, origin: Reader) -> None:
        try:
            while isinstance(response := await origin.response(), h11.InformationalResponse):
                pass
            inflater = await self._pass_head(response)
            while True:
                # What has arrived goes on as one piece, so its size tells nothing of what was held back.
                data, last = await origin.body_so_far()
                for part in inflater.parts(data) if inflater else ():
                    await self._pass_part(part, last=False)
                if last and inflater and not inflater.whole:
                    raise zlib.error
                await self._pass_part(b"" if inflater else data, last=last)
                if last:
                    return
        except Refused as refused:
            await self._fail(refused)
        except _FAILURES:
            # Never the error's own text, which may quote the reply.
            await self._fail(Refused(502, f"{self._gateway.origin} broke off, or sent no HTTP response"))

    async def _pass_head(self, response: h11.Response) -> Inflater | None:
        encoding = b",".join(value.lower() for name, value in response.headers if name == b"content-encoding")
        packed = bool(self._secrets) and encoding not in (b"", b"identity")
        if packed and encoding not in Inflater.ENCODINGS:
            raise Refused(
                502, f"{self._gateway.origin} compressed its reply, so it cannot be checked for secrets"
            )
        resized = self._secrets and self._request.method != b"HEAD"
        dropped = [
            b"transfer-encoding",
            *[b"content-length"] * bool(resized),
            *[b"content-encoding"] * packed,
        ]
        scrubbed = self._swap.scrubbed
        headers = [
            (scrubbed(name), scrubbed(self._local(name, value)))
            for name, value in passed_on(response, *dropped)
        ]
        status, reason = response.status_code, scrubbed(response.reason)
        if self._passage and status < 300:
            self._swap = Swap(
                {given: real for given, real in self._secrets.items() if len(real) >= _SHORTEST_MODEL_KEY}
            )
        head = h11.Response(status_code=status, reason=reason, headers=[*headers, (b"Connection", b"close")])
        self._answering = True
        self._copy((status, headers))
        await self._send(self._reader.framed(head))
        return Inflater() if packed else None

    def _local(self, name: bytes, value: bytes) -> bytes:
        """A link back to the origin leads to the gateway, where the stand-in works."""
        if not self._secrets or name.lower() not in (b"location", b"link"):
            return value
        theirs = f"{self._gateway.origin.scheme}://{self._gateway.host}/".encode()
        ours = self._gateway.address.encode() + b"/"
        return re.sub(rb"(^|<)" + re.escape(theirs), rb"\g<1>" + ours, value)

    async def _pass_part(self, data: bytes, *, last: bool) -> None:
        framed = b""
        if data := self._swap.scrubbed_part(data, last=last):
            self._copy(data)
            framed = self._reader.framed(h11.Data(data=data))
        if last:
            self._copy(None)
            framed += self._reader.framed(h11.EndOfMessage())
        await self._send(framed)
        await checkpoint()

    async def _send(self, data: bytes) -> None:
        if not await offer(self._client, data):
            if self._passage:
                self._passage.abandoned = True
            raise anyio.BrokenResourceError

    async def _fail(self, refused: Refused) -> None:
        self._copy(httpx2.ReadError(str(refused)))
        if not self._answering:
            await offer(self._client, own_answer(refused.status, str(refused)))
        elif self._request.http_version < b"1.1":
            # Its body has no last chunk whose absence would show the cut.
            self._client.reset_on_close()

    def _copy(self, part: tuple[int, Headers] | bytes | Exception | None) -> None:
        if self._passage:
            self._passage.arrived(part)


def origin_of(url: str) -> Target:
    """Raises ValueError, unless it is an http or https URL."""
    parts = urlsplit(url)
    if parts.scheme not in hosts.PORTS:
        raise ValueError("it is not an http or https URL")
    return Target(
        parts.scheme, hosts.canonical(parts.hostname or ""), parts.port or hosts.PORTS[parts.scheme]
    )


def _path_of(request: h11.Request) -> bytes:
    if any(name == b"upgrade" and b"websocket" in value.lower() for name, value in request.headers):
        raise Refused(426, "the gateway carries plain HTTP, not WebSockets")
    if request.method == b"CONNECT" or not request.target.startswith(b"/"):
        raise Refused(400, "the gateway leads to one service and is no proxy; ask it for a path")
    return request.target


def _is_quiet(connection: socket.socket) -> bool:
    """False if the origin has closed it, or said something unasked."""
    with suppress(OSError):
        try:
            connection.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return True
    return False


@cache
def _tls_context(file: str | None, folder: str | None, more: str | None) -> ssl.SSLContext:
    context = (
        ssl.create_default_context(cafile=file, capath=folder)
        if file or folder
        else httpx2.create_ssl_context()
    )
    if more:
        context.load_verify_locations(more)
    return context
