"""The page over HTTP. Its files hold no data and are open to all; its API needs the token."""

import hmac
import json
import secrets
from collections.abc import Sequence

from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mur_mcp.errors import MurError, Refusal
from mur_mcp.page import assets
from mur_mcp.records.text import inert
from mur_mcp.runs.supervisor import Supervisor

_ROOT = "/ui/"
_JSON = "application/json"
_MOST_REQUEST_BYTES = 1 << 20
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class WebPage:
    """An ASGI app: the page under /ui/, with a person's authority, and `others` everywhere else."""

    def __init__(self, supervisor: Supervisor, hosts: Sequence[str], others: ASGIApp | None = None) -> None:
        self._supervisor = supervisor.acting_as("cli")
        self._others = others or RedirectResponse(_ROOT)
        settings = TransportSecuritySettings(allowed_hosts=list(hosts), validate_origin=False)
        self._host_check = TransportSecurityMiddleware(settings)
        # Not the MCP token, which a model's client holds. It ends with the process, since an open tab goes
        # on sending it to whoever takes the port next.
        self._token = secrets.token_urlsafe(32)

    def url(self, origin: str) -> str:
        """Browsers send no fragment. A cookie would go to every port of the host, a job's too."""
        return f"{origin}{_ROOT}#token={self._token}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not f"{scope['path']}/".startswith(_ROOT):
            return await self._others(scope, receive, send)
        response = await self._respond(Request(scope, receive))
        response.headers.update(_HEADERS)
        return await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        if refusal := await self._host_check.validate_request(request):
            return refusal
        # Another port of the same host is another origin: a job may be serving it.
        host = request.headers["host"]
        if request.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return PlainTextResponse("Invalid Origin header", 403)
        if not (path := request.scope["path"]).startswith(_ROOT):
            return RedirectResponse(_ROOT)
        name = path.removeprefix(_ROOT) or "index.html"
        if (request.method, name) == ("POST", "api"):
            return await self._serve_api(request)
        if request.method in ("GET", "HEAD") and name in assets.files():
            text, media_type = assets.files()[name]
            return Response(text, media_type=media_type)
        return PlainTextResponse("Not Found", 404)

    async def _serve_api(self, request: Request) -> Response:
        from mur_mcp.page.api import serve_request

        given = request.headers.get("authorization", "")
        if not hmac.compare_digest(given.encode(), f"Bearer {self._token}".encode()):
            return _failure(Refusal("this page's token is missing or old", "run `mur-mcp ui`"), 401)
        if int(request.headers.get("content-length", _MOST_REQUEST_BYTES + 1)) > _MOST_REQUEST_BYTES:
            return _failure(MurError("E-ARG-005", "the request is over 1 MiB", "send less text"), 413)
        try:
            fields = await request.json()
        except (ValueError, RecursionError):
            return _failure(MurError("E-ARG-001", "the request is not JSON"), 400)
        try:
            return Response(json.dumps(await serve_request(self._supervisor, fields)), 200, None, _JSON)
        except MurError as error:
            return _failure(error, 400)


def _failure(error: MurError, status: int) -> Response:
    return Response(json.dumps({"error": inert(str(error))}), status, None, _JSON)
