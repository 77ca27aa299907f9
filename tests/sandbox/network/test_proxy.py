"""The proxy on real sockets, with a raw client."""

import hashlib
import random
import socket
import struct
import threading
import tracemalloc
from contextlib import ExitStack, suppress

import anyio
import pytest

from mur_mcp.sandbox.network import messages, routes, streams
from mur_mcp.sandbox.network.edge import relay
from mur_mcp.sandbox.network.streams import TcpStream
from tests.support.mur import free_port, until
from tests.support.network import MEGABYTE, Proxy, Site, dial, echo, read_all, read_head, seen, status

both_ways = pytest.mark.parametrize("ask", [Proxy.get, Proxy.get_by_tunnel], ids=["plain", "tunnel"])


@both_ways
@pytest.mark.parametrize(
    ("entry", "allowed", "refused", "recorded"),
    [
        ("one.test", "one.test", "two.test", "two.test"),
        ("one.test", "one.test", "a.one.test", "a.one.test"),
        ("*.one.test", "a.b.one.test", "one.test", "one.test"),
        ("*.one.test", "a.one.test", "done.test", "done.test"),
        ("One.Test", "oNE.tEST", "TWO.test", "two.test"),
        ("one.test", "one.test.", "two.test.", "two.test"),
        ("one.test.", "one.test", "two.test", "two.test"),
        ("one.test", "127.0.0.1", "127.0.0.2", "127.0.0.2"),
        ("one.test", "[::ffff:127.0.0.1]", "[::ffff:127.0.0.2]", "127.0.0.2"),
        ("one.test", "127.0.0.1", "2130706433", "2130706433"),
    ],
)
def test_a_host_is_reached_only_if_listed(proxy, site, names, ask, entry, allowed, refused, recorded):
    through = proxy(entry, "127.0.0.1")
    assert status(ask(through, f"{refused}:{site.port}")) == 403
    assert through.denied == [f"{recorded}:{site.port}"]
    assert site.connections == 0
    assert names.asked == []
    assert seen(ask(through, f"{allowed}:{site.port}"))["line"] == "GET / HTTP/1.1"


@both_ways
def test_a_listed_port_grants_no_other(mur, proxy, site, ask):
    other = Site(mur.stack)
    through = proxy(f"one.test:{site.port}", "127.0.0.1")
    assert status(ask(through, f"one.test:{site.port}")) == 200
    assert status(ask(through, f"one.test:{other.port}")) == 403
    assert other.connections == 0


@both_ways
def test_ipv6(mur, proxy, ask):
    site = Site(mur.stack, host="::1")
    assert status(ask(closed := proxy("127.0.0.1", "six.test"), f"[::1]:{site.port}")) == 403
    assert status(ask(closed, f"six.test:{site.port}")) == 403
    assert closed.denied == [f"[::1]:{site.port}", f"six.test:{site.port}"]
    assert site.connections == 0
    assert seen(ask(through := proxy("::1", "six.test"), f"[0:0::0001]:{site.port}"))
    assert seen(ask(through, f"six.test:{site.port}"))


@both_ways
@pytest.mark.parametrize("entry", ["one.test", "*.test", "*"])
def test_a_name_that_resolves_inward_needs_its_address_listed(proxy, site, ask, entry):
    answer = ask(closed := proxy(entry), f"one.test:{site.port}")
    assert status(answer) == 403
    assert f'network.allow: ["one.test:{site.port}", "127.0.0.1:{site.port}"]' in answer.decode()
    assert site.connections == 0
    assert seen(ask(proxy(*closed.denied), f"one.test:{site.port}"))


def test_only_the_addresses_that_passed_are_tried_in_turn(mur, proxy, names):
    unlisted = Site(mur.stack, host="127.0.0.2")
    names.known["one.test"] = "127.0.0.2 127.0.0.3"
    assert status(proxy("one.test", "127.0.0.3").get(f"one.test:{unlisted.port}")) == 502
    assert unlisted.connections == 0
    names.known["one.test"] = "127.0.0.3 127.0.0.2"
    assert seen(proxy("one.test", "127.0.0.3", "127.0.0.2").get(f"one.test:{unlisted.port}"))
    assert names.asked == ["one.test"] * 2


def test_the_url_decides_and_replaces_the_host_header(proxy, site):
    through = proxy("one.test", "127.0.0.1")
    assert status(through.get(f"two.test:{site.port}", headers="Host: one.test\r\n")) == 403
    assert status(through.get(f"one.test@two.test:{site.port}")) == 403
    answer = through.get(f"one.test:{site.port}", headers="Host: two.test\r\n")
    assert seen(answer)["headers"]["Host"] == f"one.test:{site.port}"


def test_nothing_travels_behind_a_plain_request(mur, proxy):
    received = []
    site = Site(mur.stack, lambda connection: received.append(read_all(connection)))
    first = f"POST http://127.0.0.1:{site.port}?q HTTP/1.1\r\nHost: x\r\nContent-Length: 90\r\n"
    first += "Connection: Transfer-Encoding, X-Hop\r\nX-Hop: 1\r\nProxy-Authorization: x\r\n"
    first += "Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
    proxy("127.0.0.1").send(first + "GET http://two.test/ HTTP/1.1\r\nHost: two.test\r\n\r\n")
    expected = f"POST /?q HTTP/1.1\r\nHost: 127.0.0.1:{site.port}\r\nTransfer-Encoding: chunked\r\n"
    assert received == [f"{expected}Connection: close\r\n\r\n2\r\nhi\r\n0\r\n\r\n".encode()]


def test_an_upload_waits_for_the_servers_continue(proxy, site):
    with dial(proxy("127.0.0.1").port) as client:
        head = f"POST http://127.0.0.1:{site.port}/ HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
        client.sendall(f"{head}Content-Length: {len(MEGABYTE)}\r\n\r\n".encode())
        assert status(read_head(client)) == 100
        client.sendall(MEGABYTE)
        assert seen(read_all(client))["body"] == MEGABYTE.decode("latin-1")


def test_an_old_client_is_answered_in_its_own_version(proxy, site):
    answer = proxy("127.0.0.1").send(f"GET http://127.0.0.1:{site.port}/a HTTP/1.0\r\n\r\n")
    assert seen(answer)["line"] == "GET /a HTTP/1.0"


def test_a_tunnel_can_be_closed_one_way(mur, proxy):
    with proxy("127.0.0.1").tunnel(f"127.0.0.1:{Site(mur.stack, echo).port}") as client:
        client.sendall(b"hello")
        client.shutdown(socket.SHUT_WR)
        assert read_all(client) == b"hello[end]"


def test_a_cut_download_is_not_passed_off_as_whole(mur, proxy):
    begun = threading.Event()

    def cut(connection):
        read_head(connection)
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        begun.wait()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with dial(proxy("127.0.0.1").port) as client:
        client.sendall(f"GET http://127.0.0.1:{Site(mur.stack, cut).port}/ HTTP/1.0\r\n\r\n".encode())
        assert status(read_head(client)) == 200
        begun.set()
        with pytest.raises(ConnectionResetError):
            read_all(client)


def test_a_failure_names_its_cause_and_is_no_refusal(mur, proxy, monkeypatch):
    through = proxy("*.test", "127.0.0.1")
    assert b"cannot reach absent.test:80: [Errno -2] Name or service" in through.get("absent.test")
    assert b"Connection refused" in through.get(f"one.test:{free_port()}")
    nonsense = Site(mur.stack, lambda connection: read_all(connection) and connection.sendall(b"SSH-2.0\r\n"))
    assert b"it sent no HTTP response" in through.get(f"one.test:{nonsense.port}")
    assert through.denied == []
    monkeypatch.setattr(routes, "CONNECT_SECS", 0.05)
    assert status(Proxy(mur, ["*.test"], lambda _: anyio.sleep_forever()).get("slow.test")) == 504


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("GET /", 400),
        ("GET https://one.test/", 400),
        ("GET http://one.test:0/", 400),
        ("GET http://one..test/", 400),
        ("GET http://[::1%25lo]/", 400),
        ("CONNECT one.test", 400),
        ("CONNECT one.test:65536", 400),
        pytest.param("GET http://one.test/" + "a" * 200_000, 431, id="long"),
    ],
)
def test_a_malformed_request_is_refused(proxy, names, line, code):
    assert status(proxy("one.test").send(f"{line} HTTP/1.1\r\nHost: one.test\r\n\r\n")) == code
    assert names.asked == []


def test_a_silent_client_is_dropped(proxy, monkeypatch):
    monkeypatch.setattr(messages, "HEAD_SECS", 0.05)
    with dial(proxy("one.test").port) as client:
        assert read_all(client) == b""


def test_refusals_are_recorded_once_and_within_a_bound(proxy):
    through = proxy()
    for number in range(40):
        assert [status(through.get(f"{number}.test")) for _ in range(2)] == [403, 403]
    assert through.denied == [f"{number}.test:80" for number in range(32)]


def test_a_client_that_is_not_the_jobs_is_dropped(proxy, site):
    own = set()
    through = proxy("127.0.0.1", accepts=lambda client: client.getpeername()[1] in own)
    with dial(through.port) as stranger:
        assert read_all(stranger) == b""
    with socket.socket() as client:
        client.bind(("127.0.0.1", 0))
        own.add(client.getsockname()[1])
        client.connect(("127.0.0.1", through.port))
        client.sendall(f"GET http://127.0.0.1:{site.port}/ HTTP/1.0\r\n\r\n".encode())
        assert seen(read_all(client))


def test_connections_are_bounded_for_each_job_and_for_all(proxy, site, monkeypatch):
    def answer(through):
        with suppress(OSError):
            return status(through.get(f"127.0.0.1:{site.port}"))

    def is_busy(through):
        with dial(through.port) as client:
            return status(read_head(client)) == 503

    full, other = proxy("127.0.0.1"), proxy("127.0.0.1")
    monkeypatch.setattr(streams.resource, "getrlimit", lambda _: (8 * 130, 8 * 130))
    with ExitStack() as held:
        for _ in range(128):
            held.enter_context(dial(full.port))
        assert is_busy(full)
        for _ in range(2):
            held.enter_context(other.tunnel(f"127.0.0.1:{site.port}"))
        assert is_busy(other)
    until(lambda: answer(full) == 200)


@pytest.mark.parametrize("tunnelled", [False, True])
def test_a_download_arrives_whole_and_is_never_held(proxy, site, tunnelled):
    through, where = proxy("127.0.0.1"), f"127.0.0.1:{site.port}"
    through.get(where)
    tracemalloc.start()
    try:
        with through.tunnel(where) if tunnelled else dial(through.port) as client:
            client.sendall(
                f"GET {'' if tunnelled else 'http://' + where}/megabytes?n=48 HTTP/1.0\r\n\r\n".encode()
            )
            read_head(client)
            # The server has long been ready, so a proxy that read ahead would hold it all.
            assert [status(through.get(where)) for _ in range(10)] == [200] * 10
            digest = hashlib.file_digest(client.makefile("rb"), "sha1")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert digest.digest() == hashlib.sha1(MEGABYTE * 48).digest()
    assert peak < 4 << 20


def test_it_carries_on_while_the_servers_own_loop_is_busy(mur, proxy, site):
    through, release = proxy("127.0.0.1"), threading.Event()
    through.get(f"127.0.0.1:{site.port}")
    threading.Thread(target=mur.portal.call, args=(release.wait,)).start()
    try:
        assert len(through.get(f"127.0.0.1:{site.port}", "/megabytes?n=8")) > 8 << 20
    finally:
        release.set()


def test_its_end_closes_the_port_and_every_connection(mur, proxy):
    def is_closed(port):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) != 0

    used, unused = proxy("127.0.0.1"), proxy("127.0.0.1")
    with used.tunnel(f"127.0.0.1:{Site(mur.stack, echo).port}") as client:
        used.task.cancel()
        unused.task.cancel()
        assert read_all(client) == b""
    until(lambda: is_closed(used.port) and is_closed(unused.port))


def test_the_relay_carries_both_ways_and_survives_a_closed_port(mur):
    ports = [Site(mur.stack, echo).port, free_port()]

    async def connect():
        return TcpStream(dial(ports.pop()))

    listener = socket.create_server(("127.0.0.1", 0))
    mur.stack.callback(mur.portal.start_task_soon(relay, listener, connect).cancel)
    with dial(listener.getsockname()[1]) as client:
        assert read_all(client) == b""
    with dial(listener.getsockname()[1]) as client:
        client.sendall(b"hello")
        client.shutdown(socket.SHUT_WR)
        assert read_all(client) == b"hello[end]"


def test_fuzzed_requests_reach_only_what_is_listed(mur, proxy, site, names, caplog):
    closed = Site(mur.stack)
    through, dice = proxy(f"one.test:{site.port}", f"127.0.0.1:{site.port}"), random.Random(18)
    good, bad = f"one.test:{site.port}", f"one.test:{closed.port}"
    seeds = [
        f"GET http://{good}/a?b HTTP/1.1\r\nHost: {bad}\r\n\r\nGET http://{bad}/ HTTP/1.1\r\nHost: x\r\n\r\n",
        f"GET http://{good}@{bad}/ HTTP/1.0\r\nConnection: a, b\r\n\r\n",
        f"POST http://{good}/ HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        f"POST http://{good}/ HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\nUpgrade: x\r\n\r\nabc",
        f"CONNECT {good} HTTP/1.1\r\nHost: x\r\n\r\nGET / HTTP/1.0\r\n\r\n",
        f"CONNECT [::ffff:7f00:1]:{closed.port} HTTP/1.1\r\nHost: {good}\r\n\r\n",
    ]
    pieces = [*"@:/\\#?[].%*- \t\r\n\0\x7f\xff09", "\r\n", "%00", "two.test", good, bad, "9" * 30, "a" * 300]
    codes = set()
    for _ in range(700):
        text = dice.choice(seeds)
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(text) if dice.random() < 0.5 else 40)
            text = text[:at] + dice.choice(["", *pieces]) + text[at + dice.choice([0, 0, 1, 5]) :]
        with suppress(OSError):
            codes.add(through.send(text.encode("latin-1"))[9:12])
    assert closed.connections == 0
    assert set(names.asked) == {"one.test"}
    assert {b"200", b"400", b"403"} <= codes
    assert all(entry.isascii() and entry.isprintable() and " " not in entry for entry in through.denied)
    assert caplog.records == []
    assert seen(through.get(good))
