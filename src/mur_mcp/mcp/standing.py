"""`serve --http`: a server that outlives its clients."""

import hmac
import math
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import anyio
import uvicorn
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.mcp.app import MurServer
from mur_mcp.mcp.bearer import ensure_token, token_file
from mur_mcp.mcp.lifetime import serve
from mur_mcp.page.launcher import write_launcher
from mur_mcp.page.web import WebPage
from mur_mcp.runs.request import MAX_REQUEST_BYTES
from mur_mcp.runs.supervisor import Supervisor

_LOOK_SECS = 10
_ASK_FOR_TOKEN = "not authorized: send the token in $MUR_HOME/mcp/http-token as `Authorization: Bearer TOKEN`"
_REFUSAL = PlainTextResponse(_ASK_FOR_TOKEN, 401, {"WWW-Authenticate": "Bearer"})


class HttpServer(uvicorn.Server):
    """uvicorn, leaving the signals to us."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ours settle the runs at once; uvicorn's would first wait for every open connection."""
        yield


class _Doorway:
    """Lets only requests with the token through to the app, and knows how long the server has been idle."""

    def __init__(self, app: ASGIApp, token: str, supervisor: Supervisor) -> None:
        self._app, self._token, self._supervisor = app, token.encode(), supervisor
        self._open, self._last_used = 0, anyio.current_time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._token):
            return await _REFUSAL(scope, receive, send)
        self._open += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._open, self._last_used = self._open - 1, anyio.current_time()

    async def until_idle_for(self, seconds: float) -> None:
        while anyio.current_time() - self._last_used < seconds:
            await anyio.sleep(min(seconds / 10, _LOOK_SECS))
            if self._open or self._supervisor.busy:
                self._last_used = anyio.current_time()


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        what = f"cannot listen on {_in_url(host)}:{port}: {error.strerror}"
        raise MurError("E-NET-001", what, "pass another --port") from None


def serve_on(
    listener: socket.socket,
    capsule_folders: Sequence[Path],
    names: Sequence[str] = ("127.0.0.1",),
    idle_secs: float = math.inf,
) -> NoReturn:
    """`names` are those that clients reach it by, the usual one first."""
    home, names = Home.from_environment(), [_in_url(names[0]), *names[1:]]
    token, url = ensure_token(home), f"http://{names[0]}:{listener.getsockname()[1]}/mcp"
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    hosts = [each for name in ("127.0.0.1", "localhost", "[::1]", *names) for each in (name, f"{name}:*")]
    origins = [f"{scheme}://{pattern}" for scheme in ("http", "https") for pattern in hosts]
    security = TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)

    async def transport(server: MurServer) -> None:
        app = server.streamable_http_app(max_request_body_size=MAX_REQUEST_BYTES, transport_security=security)
        doorway = _Doorway(app, token, server.supervisor)
        page = WebPage(server.supervisor, hosts, doorway)
        write_launcher(home, page.url(url.removesuffix("/mcp")), standing=True)
        http = HttpServer(uvicorn.Config(page, log_config=None, ws="none", interface="asgi3"))

        async def leave_when_idle() -> None:
            await doorway.until_idle_for(idle_secs)
            # At once: a request that came in now would start work on a server that is leaving.
            for accepting in http.servers:
                accepting.close()
            http.should_exit = True

        print(f"mur-mcp: serving {url} (token in {token_file(home)})", file=sys.stderr, flush=True)
        print("mur-mcp: `mur-mcp ui --standing` opens its page", file=sys.stderr, flush=True)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(leave_when_idle)
            await http.serve([listener])
            tasks.cancel_scope.cancel()

    serve(capsule_folders, transport)
