"""`serve --http`: a server that outlives its clients."""

import hmac
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import uvicorn
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.runs.request import MAX_REQUEST_BYTES
from mur_mcp.server.app import MurServer
from mur_mcp.server.bearer import ensure_token, token_file
from mur_mcp.server.lifetime import serve


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ours settle the runs at once; uvicorn's would first wait for every open connection."""
        yield


def _behind_token(app: ASGIApp, token: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if not (
                scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())
            ):
                text = (
                    "not authorized: send the token in $MUR_HOME/mcp/http-token "
                    "as `Authorization: Bearer TOKEN`"
                )
                return await PlainTextResponse(text, 401, {"WWW-Authenticate": "Bearer"})(
                    scope, receive, send
                )
        return await app(scope, receive, send)

    return guarded


def serve_http(capsule_folders: Sequence[Path], host: str, port: int, other_names: Sequence[str]) -> NoReturn:
    home = Home.from_environment()
    token, shown = ensure_token(home), f"[{host}]" if ":" in host else host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise MurError(
            "E-NET-001", f"cannot listen on {shown}:{port}: {error.strerror}", "pass another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    names = ["127.0.0.1", "localhost", "[::1]", shown, *other_names]
    hosts = [pattern for name in names for pattern in (name, f"{name}:*")]
    origins = [f"{scheme}://{pattern}" for scheme in ("http", "https") for pattern in hosts]
    security = TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)

    async def transport(server: MurServer) -> None:
        app = server.streamable_http_app(max_request_body_size=MAX_REQUEST_BYTES, transport_security=security)
        config = uvicorn.Config(_behind_token(app, token), log_config=None, ws="none", interface="asgi3")
        print(
            f"mur-mcp: serving http://{shown}:{port}/mcp (token in {token_file(home)})",
            file=sys.stderr,
            flush=True,
        )
        await _Uvicorn(config).serve([listener])

    serve(capsule_folders, transport)
