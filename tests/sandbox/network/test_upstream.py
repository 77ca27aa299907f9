"""Through a proxy of the user's, which the test plays."""

from base64 import b64encode

import pytest

from tests.support.mur import free_port
from tests.support.network import Site, certificate, echo, read_head, seen, status

LOGIN = "me:p%40ss"
BASIC = f"Basic {b64encode(b'me:p@ss').decode()}"


def tunnelling(heads, answer=b"HTTP/1.1 200 OK\r\n\r\n[greeting]"):
    def serve(connection):
        heads.append(read_head(connection).decode())
        connection.sendall(answer)
        echo(connection)

    return serve


def test_a_plain_request_goes_there_whole_with_the_login(proxy, site, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{LOGIN}@proxy.test:{site.port}")
    through = proxy("far.test")
    assert status(through.get("two.test")) == 403
    assert site.connections == 0
    request = seen(through.get("far.test", "/a?b", "Host: two.test\r\nProxy-Authorization: mine\r\n"))
    assert request["line"] == "GET http://far.test/a?b HTTP/1.1"
    assert request["headers"] == {"Host": "far.test", "Connection": "close", "Proxy-Authorization": BASIC}


@pytest.mark.parametrize("scheme", ["", "http://", "https://"])
def test_a_tunnel_goes_through_it(mur, proxy, monkeypatch, scheme):
    context, trusted = certificate(mur.folder, "proxy.test") if scheme == "https://" else (None, None)
    theirs = Site(mur.stack, tunnelling(heads := []), tls=context)
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}{LOGIN}@proxy.test:{theirs.port}")
    if context:
        assert b"CERTIFICATE_VERIFY_FAILED" in proxy("far.test").get_by_tunnel("far.test:443")
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    with proxy("far.test").tunnel("far.test:443") as client:
        client.sendall(b"hello")
        assert client.makefile("rb").read(15) == b"[greeting]hello"
    expected = f"CONNECT far.test:443 HTTP/1.1\r\nHost: far.test:443\r\nProxy-Authorization: {BASIC}\r\n\r\n"
    assert heads == [expected]


def test_socks(mur, proxy, monkeypatch):
    script = [
        (b"\5\2\0\2", b"\5\2"),
        (b"\1\2me\4p@ss", b"\1\0"),
        (b"\5\1\0\3\x08far.test\0\x50", b"\5\0\0\1\0\0\0\0\0\0"),
    ]
    heard = []

    def serve(connection):
        for expected, reply in script:
            heard.append(connection.recv(len(expected)))
            connection.sendall(reply)
        heard.append(read_head(connection))
        connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    monkeypatch.setenv("ALL_PROXY", f"socks5h://{LOGIN}@proxy.test:{Site(mur.stack, serve).port}")
    assert status(proxy("far.test").get("far.test")) == 204
    request = b"GET / HTTP/1.1\r\nHost: far.test\r\nConnection: close\r\n\r\n"
    assert heard == [*(expected for expected, _ in script), request]


def test_no_proxy_goes_around_it(mur, proxy, site, monkeypatch):
    theirs = Site(mur.stack)
    monkeypatch.setenv("http_proxy", f"proxy.test:{theirs.port}")
    monkeypatch.setenv("no_proxy", "one.test")
    through = proxy("*.test", "127.0.0.1")
    through.get(f"one.test:{site.port}")
    assert (site.connections, theirs.connections) == (1, 0)
    through.get(f"two.test:{site.port}")
    assert (site.connections, theirs.connections) == (1, 1)


def test_its_failure_is_named_without_its_login_and_nothing_goes_around_it(mur, proxy, site, monkeypatch):
    refusing = Site(mur.stack, tunnelling([], b"HTTP/1.1 407 Login\r\n\r\n"))
    babbling = Site(mur.stack, lambda connection: connection.sendall(connection.recv(9)[::-1]))
    # A connection that is closed with input unread is reset.
    resetting = Site(mur.stack, lambda connection: connection.recv(1))
    for url, cause in {
        f"http://{LOGIN}@proxy.test:{refusing.port}": "it answered 407",
        f"http://{LOGIN}@proxy.test:{free_port()}": "Connection refused",
        f"socks5://{LOGIN}@proxy.test:{babbling.port}": "SOCKS",
        f"socks5://{LOGIN}@proxy.test:{resetting.port}": "SOCKS",
        f"gopher://{LOGIN}@proxy.test": "its URL is not",
        f"http://{LOGIN}/@proxy.test": "its URL is not",
    }.items():
        monkeypatch.setenv("https_proxy", url)
        answer = proxy("one.test", "127.0.0.1").get_by_tunnel(f"one.test:{site.port}").decode()
        assert status(answer) == 502
        assert cause in answer
        assert "40ss" not in answer
    assert site.connections == 0
