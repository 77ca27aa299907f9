"""Going out through the user's own proxy: HTTP, HTTPS or SOCKS 5."""

from base64 import b64encode
from urllib.parse import unquote_to_bytes, urlsplit

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream
from socksio import ProtocolError, socks5

from mur_mcp.sandbox.network.messages import Headers, Reader, head
from mur_mcp.sandbox.network.routes import Resolver, Target
from mur_mcp.sandbox.network.streams import connect

_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
# What follows the fifth byte of a SOCKS reply, by the type of its address. A name's length is that byte.
_SOCKS_REST = {1: 5, 4: 17}


class Upstream:
    """The proxy that a variable names. No error holds its URL, since the job reads them."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            usual_port = _PORTS[parts.scheme]
            self._scheme, self._host, self._port = parts.scheme, parts.hostname, parts.port or usual_port
        except (ValueError, KeyError):
            raise OSError("its URL is not a valid http, https, socks5 or socks5h one") from None
        self._user, self._password = (
            unquote_to_bytes(part or "") for part in (parts.username, parts.password)
        )

    @property
    def speaks_http(self) -> bool:
        return self._scheme.startswith("http")

    @property
    def login(self) -> Headers:
        secret = b64encode(self._user + b":" + self._password)
        return [(b"Proxy-Authorization", b"Basic " + secret)] if self._user else []

    async def connect(self, resolve: Resolver) -> ByteStream:
        connection = await connect(await resolve(self._host or ""), self._port)
        if self._scheme != "https":
            return connection
        try:
            return await TLSStream.wrap(connection, hostname=self._host, standard_compatible=False)
        except BaseException:
            connection.socket.close()
            raise

    async def open_tunnel(self, stream: ByteStream, target: Target) -> bytes:
        """Returns whatever the target has sent already."""
        if not self.speaks_http:
            try:
                return await self._open_socks_tunnel(stream, target)
            # Whether a peer that hangs up is seen as an end or as a reset is a matter of timing.
            except (ProtocolError, anyio.IncompleteRead, ConnectionError, OverflowError):
                raise OSError("it hung up, or does not speak SOCKS 5") from None
        where = str(target).encode()
        await stream.send(head(b"CONNECT %s HTTP/1.1" % where, [(b"Host", where), *self.login]))
        reader = Reader(stream, of_request=False)
        if not 200 <= (status := (await reader.response()).status_code) < 300:
            raise OSError(f"it answered {status}")
        return reader.unread

    async def _open_socks_tunnel(self, stream: ByteStream, target: Target) -> bytes:
        replies = BufferedByteReceiveStream(stream)
        methods = socks5.SOCKS5AuthMethod
        offered = [methods.NO_AUTH_REQUIRED] + [methods.USERNAME_PASSWORD] * bool(self._user)
        await stream.send(socks5.SOCKS5AuthMethodsRequest(offered).dumps())
        method = socks5.SOCKS5AuthReply.loads(await replies.receive_exactly(2)).method
        accepted = method in offered
        if accepted and method == methods.USERNAME_PASSWORD:
            await stream.send(socks5.SOCKS5UsernamePasswordRequest(self._user, self._password).dumps())
            accepted = socks5.SOCKS5UsernamePasswordReply.loads(await replies.receive_exactly(2)).success
        if not accepted:
            raise OSError("it refused the login")
        where = target.host, target.port
        await stream.send(
            socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, where).dumps()
        )
        _, failure, _, kind, length = await replies.receive_exactly(5)
        if failure:
            raise OSError(f"it answered with the SOCKS code {failure}")
        await replies.receive_exactly(_SOCKS_REST.get(kind, length + 2))
        return replies.buffer
