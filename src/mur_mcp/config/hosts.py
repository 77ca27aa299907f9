"""The entries of `network.allow`: which hosts and ports each one grants."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from mur_mcp.errors import quoted

Address = IPv4Address | IPv6Address

EVERYTHING = "*"
_NAME = re.compile(r"(?=.{1,253}\Z)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
PORTS = {"http": 80, "https": 443}
_NAT64 = IPv6Network("64:ff9b::/96")


def address_of(host: str) -> Address | None:
    """None for a name. An IPv4 address in IPv6's notation is the IPv4 address."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def is_inward(address: Address) -> bool:
    """Whether it is anything but one host on the internet: loopback, private, link-local and the like."""
    if isinstance(address, IPv6Address):
        carried = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.sixtofour
        if carried or address.is_site_local:
            return not carried or is_inward(carried)
    return not address.is_global or address.is_multicast or address.is_reserved


def is_this_machine(host: str) -> bool:
    """Whether it is a loopback address, or the unspecified one, which leads there too."""
    address = address_of(host)
    return bool(address and (address.is_loopback or address.is_unspecified))


def canonical(host: str) -> str:
    """The one spelling of a name or an address. Raises ValueError if it is neither."""
    name = (host if host.isascii() else host.encode("idna").decode()).lower().removesuffix(".")
    if "%" not in name and (address := address_of(name)):
        return str(address)
    if not _NAME.fullmatch(name):
        raise ValueError(f"{quoted(host)} is not a host name or an address")
    return name


def authority(host: str, port: int | None) -> str:
    """`host:port`, as a URL or an entry has it."""
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


class Pattern(NamedTuple):
    """One entry. `host` is a name, an address, `*.suffix`, or `*` for the internet; no port means any."""

    host: str
    port: int | None

    def covers(self, host: str) -> bool:
        """`host` may be another pattern's."""
        address = address_of(host)
        if self.host == EVERYTHING:
            return not (address and is_inward(address))
        if self.host.startswith("*.") and not address:
            return host.endswith(self.host[1:])
        return host == self.host


def pattern(entry: str) -> Pattern:
    """Raises ValueError if it is malformed."""
    with suppress(ValueError):
        bare = f"[{entry}]" if ":" in entry and address_of(entry) else entry
        url = urlsplit(bare if "://" in bare else f"//{bare}")
        plain = url.path in ("", "/") and not (url.query or url.username or " " in entry)
        if (host := url.hostname) and plain and url.scheme in ("", *PORTS):
            port = url.port or PORTS.get(url.scheme)
            wildcard = "*." * host.startswith("*.")
            # Any other spelling, such as api-*.example.com, grants only what is spelt the same.
            with suppress(ValueError):
                host = wildcard + canonical(host.removeprefix(wildcard))
            if host != EVERYTHING or port or entry == EVERYTHING:
                return Pattern(host, port)
            return Pattern("*/", None)
    forms = 'a host, *.suffix or an address, with or without :port; an http(s) URL without a path; or "*"'
    raise ValueError(f"{quoted(entry)} must be {forms}")


def checked(entry: str) -> str:
    pattern(entry)
    return entry


def permits(allow: Sequence[str], host: str, port: int | None) -> bool:
    """`host` is canonical. Even `*` leaves out the host's loopback, since the job has its own."""
    if EVERYTHING in allow and not is_this_machine(host):
        return True
    return any(each.port in (None, port) and each.covers(host) for each in map(pattern, allow))


def permits_url(allow: Sequence[str], url: str) -> bool:
    """For a model's endpoint, which the server calls itself."""
    return EVERYTHING in allow or permits(allow, *pattern(urlsplit(url)._replace(path="", query="").geturl()))


def common(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    """The entries that grant what both lists do."""
    if EVERYTHING in first or EVERYTHING in second:
        return tuple(first if EVERYTHING in second else second)
    both = (
        authority(narrow.host, one.port or other.port)
        for one in map(pattern, first)
        for other in map(pattern, second)
        if one.port == other.port or not (one.port and other.port)
        for wide, narrow in ((one, other), (other, one))
        if wide.covers(narrow.host) and _is_well_formed(narrow.host)
    )
    return tuple(dict.fromkeys(both))


def grant_line(denied_hosts: Iterable[str]) -> str:
    """The line of a manifest that grants them."""
    return f"capabilities.network.allow: {json.dumps(list(denied_hosts))}"


def _is_well_formed(host: str) -> bool:
    return host == EVERYTHING or bool(_NAME.fullmatch(host.removeprefix("*.")) or address_of(host))
