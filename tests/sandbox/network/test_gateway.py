"""The gateway on real sockets, between a raw client and an origin that the test plays."""

import gzip
import http.client
import json
import random
import socket
import threading
from base64 import b64encode
from functools import partial
from itertools import pairwise
from queue import Queue
from urllib.parse import quote

import httpx2
import pytest

from mur_mcp.sandbox.network import edge
from mur_mcp.sandbox.network.gateway import Gateway
from mur_mcp.sandbox.network.scrubbing import Swap
from tests.support.mur import free_port, until
from tests.support.network import MEGABYTE, Site, certificate, dial, read_all, read_head, status

REAL, GIVEN = "sk/real+secret=0123456789", "the-stand-in"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@pytest.fixture
def gateway(mur):
    """Serves one for a site or a URL, and returns its port."""

    def start(origin, watch=None, **environment):
        url = origin if isinstance(origin, str) else f"http://127.0.0.1:{origin.port}"
        listener = socket.create_server(("127.0.0.1", 0))
        made = Gateway(url, {GIVEN: REAL}, watch, environment=environment)
        mur.stack.callback(mur.portal.start_task_soon(made.serve, listener, lambda _: True).cancel)
        return listener.getsockname()[1]

    return start


@pytest.fixture
def answering(mur):
    """An origin that sends these in turn. It waits at an event."""

    def start(*parts):
        def serve(connection):
            read_head(connection)
            for part in parts:
                part.wait(20) if isinstance(part, threading.Event) else connection.sendall(part)

        return Site(mur.stack, serve)

    return start


def ask(port, path="/", body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request("POST" if body else "GET", path, body, {"Authorization": f"Bearer {GIVEN}"} | headers)
    return connection.getresponse()


def raw(port, request):
    with dial(port) as client:
        client.sendall(request.encode())
        return read_all(client)


def test_the_secret_goes_into_the_headers_alone_and_does_not_come_back(gateway, site):
    login = b64encode(f"me:{GIVEN}".encode()).decode()
    headers = {"Login": f"Basic {login}", "Range": "bytes=0-9", "Accept-Encoding": "br", "Host": "two.test"}
    echoed = json.load(ask(gateway(site), f"/{GIVEN}?key={GIVEN}", GIVEN, **headers))
    [request] = site.requests
    assert (request["line"], request["body"]) == (f"POST /{GIVEN}?key={GIVEN} HTTP/1.1", GIVEN)
    assert request["headers"] == {
        "Host": f"127.0.0.1:{site.port}",
        "Content-Length": str(len(GIVEN)),
        "Authorization": f"Bearer {REAL}",
        "Login": f"Basic {b64encode(f'me:{REAL}'.encode()).decode()}",
        "Accept-Encoding": "identity",
    }
    assert echoed["headers"] == request["headers"] | {
        "Authorization": f"Bearer {GIVEN}",
        "Login": f"Basic {login}",
    }


def test_headers_can_be_added_and_the_secret_kept_to_some(mur, site):
    made = Gateway(
        f"http://127.0.0.1:{site.port}", {GIVEN: REAL}, headers={"X-Key": GIVEN}, key_headers={"x-key"}
    )
    with mur.portal.wrap_async_context_manager(edge.component_network([], print, [made])) as network:
        ask(
            int(network.address("http", f"127.0.0.1:{site.port}").split(":")[1]), **{"x-key": "its own"}
        ).read()
    sent = site.requests[0]["headers"]
    assert (sent["X-Key"], sent["Authorization"], "x-key" in sent) == (REAL, f"Bearer {GIVEN}", False)


def test_it_speaks_tls_to_a_trusted_origin_and_keeps_the_connection(mur, gateway, names, monkeypatch):
    names.install(monkeypatch)
    context, trusted = certificate(mur.folder, "one.test")
    site = Site(mur.stack, tls=context)
    for name, environment in {"one.test": {}, "two.test": {"SSL_CERT_FILE": str(trusted)}}.items():
        refused = ask(gateway(f"https://{name}:{site.port}", **environment))
        assert (refused.status, b"CERTIFICATE_VERIFY_FAILED" in refused.read()) == (502, True)
    assert site.requests == []
    port, before = gateway(f"https://one.test:{site.port}", SSL_CERT_FILE=str(trusted)), site.connections
    assert [len(ask(port, "/megabytes?n=2", MEGABYTE).read()) for _ in range(3)] == [2 << 20] * 3
    assert site.requests[-1]["headers"]["Authorization"] == f"Bearer {REAL}"
    assert site.requests[-1]["body"] == MEGABYTE.decode("latin-1")
    assert site.connections < before + 3


def test_no_request_chooses_where_it_goes(mur, gateway, site):
    port, other = gateway(site), Site(mur.stack)
    there, rest = f"127.0.0.1:{other.port}", f"HTTP/1.1\r\nAuthorization: {GIVEN}\r\nHost: "
    assert status(raw(port, f"GET http://{there}/ {rest}{there}\r\n\r\n")) == 400
    assert status(raw(port, f"CONNECT {there} {rest}{there}\r\n\r\n")) == 400
    assert status(raw(port, f"GET @{there}/ {rest}{there}\r\n\r\n")) == 400
    assert status(raw(port, f"GET / {rest}x\r\nUpgrade: websocket\r\n\r\n")) == 426
    assert site.requests == []
    assert status(raw(port, f"GET //{there}/ {rest}{there}\r\n\r\nGET /second {rest}x\r\n\r\n")) == 200
    assert [request["headers"]["Host"] for request in site.requests] == [f"127.0.0.1:{site.port}"]
    away = ask(port, f"/redirect?to=http://{there}/")
    assert (away.status, away.headers["Location"]) == (302, f"http://{there}/")
    back = ask(port, f"/redirect?to=http://127.0.0.1:{site.port}/next")
    assert back.headers["Location"] == f"http://127.0.0.1:{port}/next"
    assert other.connections == 0


def test_a_stream_passes_at_once_with_a_secret_replaced_across_chunks(gateway, answering):
    first, second, real = threading.Event(), threading.Event(), REAL.encode()
    head = b"HTTP/1.1 401 No %s\r\nX-Key: %s\r\nTransfer-Encoding: chunked\r\n\r\n" % (real, real)
    parts = (
        head,
        chunk(b"one"),
        first,
        chunk(b"two " + real[:9]),
        second,
        chunk(real[9:] + b" sk"),
        chunk(b""),
    )
    response = ask(gateway(answering(*parts)))
    assert (response.reason, response.headers["X-Key"]) == (f"No {GIVEN}", GIVEN)
    assert response.read(3) == b"one"
    first.set()
    assert response.read(4) == b"two "
    second.set()
    assert response.read() == f"{GIVEN} sk".encode()


def test_however_a_reply_is_split_it_reads_the_same():
    dice = random.Random(27)
    forms = [REAL, quote(REAL, safe=""), REAL.replace("/", "\\/"), b64encode(REAL.encode()).decode()]
    for _ in range(300):
        words = dice.choices([*forms, REAL[:-1] + "!", "s", "sk/", "\n"], k=6)
        data, swap = "".join(words).encode(), Swap({GIVEN: REAL})
        cuts = [0, *sorted(dice.choices(range(len(data)), k=8)), len(data)]
        passed = [swap.scrubbed_part(data[a:b], last=False) for a, b in pairwise(cuts)]
        whole = b"".join([*passed, swap.scrubbed_part(b"", last=True)])
        assert whole.decode() == "".join(GIVEN if word in forms else word for word in words)


def test_a_reply_that_is_compressed_unasked_is_opened_or_refused(gateway, answering):
    def packed(encoding, body):
        return ask(
            gateway(answering(b"HTTP/1.0 200 OK\r\nContent-Encoding: %s\r\n\r\n%s" % (encoding, body)))
        )

    body = gzip.compress(bytes(1 << 20)) + gzip.compress(REAL.encode())
    opened = packed(b"gzip", body)
    assert (opened.headers["Content-Encoding"], opened.read()) == (None, bytes(1 << 20) + GIVEN.encode())
    assert packed(b"br", b"any").status == 502
    with pytest.raises(http.client.IncompleteRead):
        packed(b"gzip", body[:-9]).read()


@pytest.mark.parametrize(
    "reply", [CHUNKED + chunk(b"half sk/real"), b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nhalf sk/real"]
)
def test_a_cut_reply_stays_cut(gateway, answering, reply):
    port = gateway(answering(reply))
    with pytest.raises(http.client.IncompleteRead) as cut:
        ask(port).read()
    assert cut.value.partial == b"half "
    with pytest.raises(ConnectionResetError):
        raw(port, "GET / HTTP/1.0\r\n\r\n")


def test_a_failure_is_named_and_quotes_nothing_of_the_reply(gateway, answering, caplog):
    assert b"Connection refused" in ask(gateway(f"http://127.0.0.1:{free_port()}")).read()
    answer = raw(gateway(answering(REAL.encode() + b"\r\n\r\n")), "GET / HTTP/1.0\r\n\r\n")
    assert (status(answer), REAL.encode() in answer, caplog.records) == (502, False, [])


def test_a_client_that_leaves_frees_the_origin(mur, gateway):
    closed = threading.Event()
    site = Site(
        mur.stack,
        lambda connection: (
            read_head(connection),
            connection.sendall(CHUNKED),
            read_all(connection),
            closed.set(),
        ),
    )
    ask(gateway(site)).close()
    assert closed.wait(20)


def test_a_watcher_refuses_reads_along_and_cuts(gateway, answering):
    seen, never = Queue(), threading.Event()

    async def watch(passage):
        if passage.path == "/refused":
            passage.refusal = "not this one"
            return None
        try:
            async for part in (await passage.send()).aiter_bytes():
                seen.put(part)
                if passage.path == "/silent":
                    return passage.cut()
        except httpx2.HTTPError as error:
            seen.put(type(error))
        else:
            seen.put("whole")

    site = answering(CHUNKED + chunk(REAL.encode()) + chunk(b""))
    assert b"not this one" in ask(port := gateway(site, watch), "/refused").read()
    assert site.connections == 0
    assert ask(port).read() == GIVEN.encode()
    ask(gateway(answering(CHUNKED + chunk(b"half")), watch))
    assert [seen.get(timeout=20) for _ in range(4)] == [GIVEN.encode(), "whole", b"half", httpx2.ReadError]
    assert ask(gateway(f"http://127.0.0.1:{free_port()}", watch)).status == 502
    assert seen.get(timeout=20) is httpx2.ConnectError
    with pytest.raises((ConnectionResetError, http.client.IncompleteRead)):
        ask(gateway(answering(CHUNKED + chunk(b"half"), never), watch), "/silent").read()
    never.set()


def test_a_components_origins_meet_the_host_list(mur, site, names, monkeypatch):
    names.install(monkeypatch)
    denied, keyed = [], Gateway(f"http://two.test:{site.port}/v1", {GIVEN: REAL})
    opened = edge.component_network(["one.test", "127.0.0.1"], denied.append, [keyed])
    with mur.portal.wrap_async_context_manager(opened) as network:
        ports = [
            int(network.address("http", f"{name}.test:{site.port}").split(":")[1])
            for name in ("one", "two", "done")
        ]
        assert [ask(port).status for port in ports] == [200, 200, 403]
        with pytest.raises(ValueError, match="not a host name"):
            network.address("http", "one..test")
    assert [request["headers"]["Authorization"] for request in site.requests] == [
        f"Bearer {GIVEN}",
        f"Bearer {REAL}",
    ]
    assert denied == [f"done.test:{site.port}"]
    with socket.socket() as client:
        until(partial(client.connect_ex, ("127.0.0.1", ports[0])))
