"""Where a request may go, and the way there: direct, or through the user's HTTP, HTTPS or SOCKS 5 proxy."""

import os
import socket
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from ipaddress import ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream
from socksio import ProtocolError, socks5

from mur_mcp.config import hosts
from mur_mcp.sandbox.network.messages import Headers, Reader, Refused, head
from mur_mcp.sandbox.network.streams import BROKEN, TcpStream, connect

# Gives a name's addresses, or raises OSError.
Resolver = Callable[[str], Awaitable[Sequence[str]]]

CONNECT_SECS = 60
MOST_DENIED_HOSTS = 32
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

    @property
    def host_header(self) -> str:
        return hosts.authority(self.host, None if self.port == hosts.PORTS[self.scheme] else self.port)


class Way(NamedTuple):
    """An open connection towards a target."""

    stream: ByteStream
    socket: socket.socket
    # What the target has sent on it already.
    early: bytes = b""
    # Set where it ends at the user's HTTP proxy, which takes a whole URL and these headers.
    proxy_login: Headers | None = None


class Route(NamedTuple):
    """The addresses that passed, or else the URL of the user's proxy."""

    addresses: Sequence[str] = ()
    upstream: str | None = None


class Denied(Refused):
    """`network.allow` does not grant it. `entries` are the ones that would."""

    def __init__(self, reason: str, *entries: str) -> None:
        super().__init__(403, f"{reason}; {hosts.grant_line(entries)} grants it")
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
    """Applies one host list, and the proxy variables of an environment. With no list, it refuses nothing.

    `on_denied` gets each refused `host:port` once, on the network thread.
    """

    def __init__(
        self,
        allow: Sequence[str] | None,
        resolve: Resolver = system_resolver,
        environment: Mapping[str, str] = os.environ,
        on_denied: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._allow, self._resolve, self._environment = allow, resolve, environment
        self._on_denied, self._denied = on_denied, set[str]()

    async def reach(
        self, target: Target, secured: Callable[[ByteStream], Awaitable[ByteStream]] | None = None
    ) -> Way:
        """`secured` starts TLS on the connection. Raises Refused."""
        unreached = str(target)
        try:
            with anyio.fail_after(CONNECT_SECS), ExitStack() as unless_reached:
                route = await self.route(target)
                upstream = None
                if route.upstream:
                    unreached += " through the proxy in the server's environment"
                    upstream = UsersProxy(route.upstream)
                    connection = await connect(await self._resolve(upstream.host), upstream.port)
                else:
                    connection = await connect(route.addresses, target.port)
                unless_reached.enter_context(connection.socket)
                way = (
                    await upstream.through(connection, target)
                    if upstream
                    else Way(connection, connection.socket)
                )
                way = way._replace(stream=await secured(way.stream)) if secured else way
                unless_reached.pop_all()
                return way
        except Denied as denied:
            for entry in denied.entries:
                if entry not in self._denied and len(self._denied) < MOST_DENIED_HOSTS:
                    self._denied.add(entry)
                    self._on_denied(entry)
            raise
        except TimeoutError:
            raise Refused(504, f"cannot reach {unreached}: it did not answer in time") from None
        except (*BROKEN, anyio.EndOfStream) as error:
            why = str(error) or "it closed the connection"
            raise Refused(502, f"cannot reach {unreached}: {why}") from None

    async def route(self, target: Target) -> Route:
        """Makes no connection. Raises Denied, or OSError for a name with no address."""
        # Before any look-up, which would itself carry data out.
        if self._allow is not None and not hosts.permits(self._allow, target.host, target.port):
            raise Denied(f"{target} is not in this job's network.allow", str(target))
        upstream = self._upstream(target)
        if hosts.address_of(target.host) or (upstream and self._allow is None):
            return Route(upstream=upstream) if upstream else Route([target.host])
        try:
            found = [str(hosts.address_of(each)) for each in await self._resolve(target.host)]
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
        address, allow = hosts.address_of(found), self._allow
        return bool(
            address and (allow is None or not hosts.is_inward(address) or hosts.permits(allow, found, port))
        )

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


class UsersProxy:
    """The proxy that a variable names. No error holds its URL, since the job reads them."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            usual_port = _PORTS[parts.scheme]
            self._scheme, self.host, self.port = parts.scheme, parts.hostname or "", parts.port or usual_port
        except (ValueError, KeyError):
            raise OSError("its URL is not a valid http, https, socks5 or socks5h one") from None
        self._user, self._password = (
            unquote_to_bytes(part or "") for part in (parts.username, parts.password)
        )

    async def through(self, connection: TcpStream, target: Target) -> Way:
        """Asks it, on a new connection, for the target."""
        stream: ByteStream = connection
        if self._scheme == "https":
            stream = await TLSStream.wrap(connection, hostname=self.host, standard_compatible=False)
        elif self._scheme != "http":
            try:
                return Way(stream, connection.socket, await self._open_socks_tunnel(stream, target))
            # Whether a peer that hangs up is seen as an end or as a reset is a matter of timing.
            except (ProtocolError, anyio.IncompleteRead, ConnectionError, OverflowError):
                raise OSError("it hung up, or does not speak SOCKS 5") from None
        basic = b"Basic " + b64encode(self._user + b":" + self._password)
        login = [(b"Proxy-Authorization", basic)] if self._user else []
        if target.scheme == "http":
            return Way(stream, connection.socket, proxy_login=login)
        where = str(target).encode()
        await stream.send(head(b"CONNECT %s HTTP/1.1" % where, [(b"Host", where), *login]))
        reader = Reader.of_head(stream)
        if not 200 <= (status := (await reader.response()).status_code) < 300:
            raise OSError(f"it answered {status}")
        return Way(stream, connection.socket, reader.unread)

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
