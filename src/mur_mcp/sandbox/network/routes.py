"""Where a request may go, and the way there: direct, or through the user's HTTP, HTTPS or SOCKS 5 proxy."""

import socket
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream
from socksio import ProtocolError, socks5

from mur_mcp.config import hosts
from mur_mcp.sandbox.network.messages import Headers, Reader, head
from mur_mcp.sandbox.network.streams import connect

# Gives a name's addresses, or raises OSError.
Resolver = Callable[[str], Awaitable[Sequence[str]]]

_MOST_ADDRESSES = 8
_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
# What follows the fifth byte of a SOCKS reply, by the type of its address. A name's length is that byte.
_SOCKS_REST = {1: 5, 4: 17}


class Target(NamedTuple):
    """What a client asks for. The scheme of a tunnel is `https`."""

    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        return hosts.authority(self.host, self.port)


class Route(NamedTuple):
    """The addresses that passed, or else the URL of the user's proxy."""

    addresses: Sequence[str] = ()
    upstream: str | None = None


class Denied(Exception):
    """`network.allow` does not grant it. `entries` are the ones that would."""

    def __init__(self, reason: str, *entries: str) -> None:
        super().__init__(f"{reason}; {hosts.grant_line(entries)} grants it")
        self.entries = entries


async def system_resolver(name: str) -> list[str]:
    # A limiter of its own: one job's slow look-ups must not take the threads of another's.
    found = await anyio.to_thread.run_sync(
        lambda: socket.getaddrinfo(name, None, type=socket.SOCK_STREAM),
        abandon_on_cancel=True,
        limiter=anyio.CapacityLimiter(1),
    )
    return [str(each[4][0]) for each in found]


class Router:
    """Applies one host list, and the proxy variables of the server's environment."""

    def __init__(self, allow: Sequence[str], resolve: Resolver, environment: Mapping[str, str]) -> None:
        self._allow, self.resolve, self._environment = allow, resolve, environment

    async def route(self, target: Target) -> Route:
        """Raises Denied, or OSError for a name with no address."""
        # Before any look-up, which would itself carry data out.
        if not hosts.permits(self._allow, target.host, target.port):
            raise Denied(f"{target} is not in this job's network.allow", str(target))
        upstream = self._upstream(target)
        if hosts.address_of(target.host):
            return Route(upstream=upstream) if upstream else Route([target.host])
        try:
            found = [str(hosts.address_of(each)) for each in await self.resolve(target.host)]
        except OSError:
            # Behind a company's proxy, it is often the only one that can resolve outside names.
            if upstream:
                return Route(upstream=upstream)
            raise
        passed = [each for each in dict.fromkeys(found) if self._may_reach(each, target.port)]
        if found and not passed:
            listed = hosts.authority(found[0], target.port)
            reason = f"{target.host} resolves to {found[0]}, which is not a public address and is not listed"
            raise Denied(reason, str(target), listed)
        return Route(upstream=upstream) if upstream else Route(passed[:_MOST_ADDRESSES])

    def _may_reach(self, found: str, port: int) -> bool:
        address = hosts.address_of(found)
        return bool(address and (not hosts.is_inward(address) or hosts.permits(self._allow, found, port)))

    def _upstream(self, target: Target) -> str | None:
        local = target.host == "localhost" or hosts.is_this_machine(target.host)
        exempt = self._variable("no_proxy").replace(",", " ").split()
        if local or any(_exempts(entry, target) for entry in exempt):
            return None
        return self._variable(f"{target.scheme}_proxy") or self._variable("all_proxy") or None

    def _variable(self, name: str) -> str:
        return self._environment.get(name, self._environment.get(name.upper(), ""))


def _exempts(entry: str, target: Target) -> bool:
    """An entry of NO_PROXY is `*`, a range of addresses, or a name with all beneath it."""
    address = hosts.address_of(target.host)
    with suppress(ValueError):
        exempt = ip_network(entry, strict=False)
        return bool(address and address in exempt)
    with suppress(ValueError):
        host, port = hosts.pattern(entry.removeprefix("*.").removeprefix("."))
        beneath = not address and target.host.endswith(f".{host}")
        return port in (None, target.port) and (host in ("*", target.host) or beneath)
    return False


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
