"""Loopback servers, a scripted resolver and a proxy to put between them. Nothing here leaves loopback."""

import json
import socket
import socketserver
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

from mur_mcp.sandbox.network.proxy import serve_proxy
from mur_mcp.sandbox.network.routes import Router
from tests.support.mur import PATIENCE

MEGABYTE = bytes(range(256)) * 4096


class Site(socketserver.ThreadingTCPServer):
    """A server that counts its connections. `handler` is a request handler, or a function of a socket."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, stack, handler=None, host="127.0.0.1", tls=None):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        handler = handler or Pages
        if not isinstance(handler, type):
            handler = (lambda serve: lambda connection, *_: serve(connection))(handler)
        super().__init__((host, 0), handler)
        self.port, self.connections, self.requests, self._tls = self.server_address[1], 0, [], tls
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(self.server_close)
        stack.callback(self.shutdown)

    def finish_request(self, request, client_address):
        self.connections += 1
        try:
            with self._tls.wrap_socket(request, True) if self._tls else request as connection:
                super().finish_request(connection, client_address)
        except OSError as error:
            # Many tests hang up on purpose. One that fails shows this in its output.
            print(f"the site on port {self.port} gave up: {error!r}")


class Pages(BaseHTTPRequestHandler):
    """/megabytes?n=N, /redirect?to=URL, and for any other path the request as JSON."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        seen = {
            "line": self.requestline,
            "headers": dict(self.headers),
            "body": self._body().decode("latin-1"),
        }
        self.server.requests.append(seen)
        parts = [MEGABYTE] * int(query["n"]) if url.path == "/megabytes" else [json.dumps(seen).encode()]
        self.send_response(302 if url.path == "/redirect" else 200)
        self.send_header("Location", query.get("to", "/"))
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.end_headers()
        self.wfile.writelines(parts)

    do_POST = do_GET

    def _body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)
    connection.sendall(b"[end]")


def certificate(folder, name):
    """A server's TLS context, and the file by which a client trusts it."""
    key, public = folder / "tls.key", folder / "tls.pem"
    kind = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    subprocess.run(
        ["openssl", *kind.split(), *subject, "-keyout", key, "-out", public], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(public, key)
    return context, public


class Names:
    """A resolver that knows only these names, and remembers what it was asked."""

    def __init__(self, known):
        self.known, self.asked = known, []

    def addresses(self, name):
        self.asked.append(name)
        if name not in self.known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return self.known[name].split()

    async def __call__(self, name):
        return self.addresses(name)

    def install(self, monkeypatch):
        """As the system's resolver, for a server in this process."""

        def getaddrinfo(name, port, *_, **__):
            families = {
                each: socket.AF_INET6 if ":" in each else socket.AF_INET for each in self.addresses(name)
            }
            return [
                (family, socket.SOCK_STREAM, 0, "", (each, port or 0)) for each, family in families.items()
            ]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
        return self


def dial(port):
    client = socket.socket()
    client.settimeout(20 * PATIENCE)
    client.connect(("127.0.0.1", port))
    return client


def read_all(client):
    return b"".join(iter(lambda: client.recv(1 << 20), b""))


def read_head(client):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
        head += byte
    return head


class Proxy:
    """The proxy on a port of the host's loopback, with a raw client."""

    def __init__(self, mur, allow, resolve, accepts=None):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.denied = listener.getsockname()[1], []
        router = Router(allow, resolve, on_denied=self.denied.append)
        self.task = mur.portal.start_task_soon(serve_proxy, listener, router, accepts)
        mur.stack.callback(self.task.cancel)

    def send(self, request):
        """The whole answer."""
        with dial(self.port) as client:
            client.sendall(request.encode() if isinstance(request, str) else request)
            client.shutdown(socket.SHUT_WR)
            return read_all(client)

    def get(self, authority, path="/", headers="Host: any\r\n"):
        return self.send(f"GET http://{authority}{path} HTTP/1.1\r\n{headers}\r\n")

    def get_by_tunnel(self, authority):
        inner = "GET / HTTP/1.1\r\nHost: any\r\n\r\n"
        return self.send(f"CONNECT {authority} HTTP/1.1\r\nHost: any\r\n\r\n{inner}")

    def tunnel(self, authority):
        client = dial(self.port)
        client.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: any\r\n\r\n".encode())
        assert status(head := read_head(client)) == 200, head
        return client


def status(answer):
    return int(answer.split()[1])


def seen(answer):
    """What `Pages` was asked."""
    return json.loads(answer.rpartition(b"\r\n\r\n")[2])
