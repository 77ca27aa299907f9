"""The decision alone: no test here makes a connection."""

import pytest

from mur_mcp.sandbox.network.routes import Denied, Route, Router, Target
from tests.support.network import Names

pytestmark = pytest.mark.anyio

PUBLIC = ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]
INWARD = (
    "127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 169.254.0.7 "
    "198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 ::1 :: fe80::1 fec0::1 fc00::1 fd12::1 ff02::1 "
    "::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1::1 2001::1"
)
PROXY = "http://proxy.test:3128"


async def route(allow, addresses=PUBLIC[0], host="one.test", scheme="https", **environment):
    names = Names({host: addresses} if addresses else {})
    return await Router(allow, names, environment).route(Target(scheme, host, 443))


@pytest.mark.parametrize("address", PUBLIC)
async def test_a_listed_name_may_have_any_public_address(address):
    assert await route(["one.test"], address) == Route([address])


async def test_an_inward_address_must_be_listed():
    for address in INWARD.split():
        for allow in (["one.test"], ["*:443"], ["one.test", "10.0.0.1:80"]):
            with pytest.raises(Denied) as denied:
                await route(allow, address)
            assert (await route(denied.value.entries, address)).addresses, address


async def test_an_inward_address_among_public_ones_is_left_out():
    assert await route(["one.test"], f"10.0.0.1 {PUBLIC[0]} fe80::1%lo") == Route([PUBLIC[0]])


async def test_an_open_network_has_the_private_ones_but_not_the_hosts_loopback():
    assert await route(["*"], "10.0.0.1") == Route(["10.0.0.1"])
    for address in ("127.0.0.1", "::1", "0.0.0.0", "::", "::ffff:127.0.0.1"):
        with pytest.raises(Denied):
            await route(["*"], address)
    assert await route(["*", "127.0.0.1"], "127.0.0.1") == Route(["127.0.0.1"])


async def test_an_address_is_not_granted_by_a_name_that_has_it():
    with pytest.raises(Denied):
        await route(["one.test"], host=PUBLIC[0])
    assert await route([PUBLIC[0]], host=PUBLIC[0]) == Route([PUBLIC[0]])


async def test_the_users_proxy_is_chosen_by_scheme():
    assert (await route(["*"], HTTPS_PROXY=PROXY, http_proxy="other")).upstream == PROXY
    assert (await route(["*"], scheme="http", https_proxy=PROXY)).upstream is None
    assert (await route(["*"], https_proxy=PROXY, HTTPS_PROXY="other")).upstream == PROXY
    assert (await route(["*"], ALL_PROXY=PROXY)).upstream == PROXY
    assert (await route(["127.0.0.1"], host="127.0.0.1", https_proxy=PROXY)).upstream is None


async def test_the_users_proxy_widens_nothing_but_may_resolve():
    with pytest.raises(Denied):
        await route(["two.test"], https_proxy=PROXY)
    with pytest.raises(Denied):
        await route(["one.test"], "10.0.0.1", https_proxy=PROXY)
    assert await route(["one.test"], None, https_proxy=PROXY) == Route(upstream=PROXY)
    with pytest.raises(OSError, match="not known"):
        await route(["one.test"], None)


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "other"),
    [
        ("one.test", "a.one.test", "done.test"),
        ("x.test, .ONE.test", "one.test", "two.test"),
        ("*.one.test", "a.one.test", "two.test"),
        ("one.test:443,two.test:80", "one.test", "two.test"),
        ("<local>,[,10.0.0.0/8", "10.1.2.3", "192.168.0.1"),
        ("fd12::1", "fd12::1", "10.0.0.1"),
        ("*", "one.test", None),
    ],
)
async def test_no_proxy(no_proxy, exempt, other):
    assert (await route(["*"], host=exempt, https_proxy=PROXY, NO_PROXY=no_proxy)).upstream is None
    if other:
        assert (await route(["*"], host=other, https_proxy=PROXY, NO_PROXY=no_proxy)).upstream == PROXY
