"""Decides where a request may go. Nothing here makes a connection."""

import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple

import anyio

from mur_mcp.config import hosts

# Gives a name's addresses, or raises OSError.
Resolver = Callable[[str], Awaitable[Sequence[str]]]

_MOST_ADDRESSES = 8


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
