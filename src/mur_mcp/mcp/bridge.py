"""`serve --connect` and `--standing`: carries a stdio client's messages to a standing server, unchanged."""

import json
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.shared.inbound import encode_header_value
from mcp.types import INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR, jsonrpc_message_adapter
from pydantic_core import from_json

from mur_mcp.config.home import Home
from mur_mcp.config.models import LOOPBACK_HOSTS
from mur_mcp.errors import MurError, quoted
from mur_mcp.mcp.bearer import CONNECTION_HEADER, ensure_token
from mur_mcp.mcp.on_demand import OnDemandServer

TOKEN_VARIABLE = "MUR_MCP_TOKEN"
_LEAVING_TRIES, _LEAVING_SECS = 30, 0.1
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"

Message = dict[str, Any]


def _emit(message: object) -> None:
    print(json.dumps(message), flush=True)


def _emit_error(request_id: object, code: int, text: str) -> None:
    _emit({"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": text}})


def _parsed(line: bytes) -> Message | None:
    """None for a line that is no JSON-RPC message, which it answers with an error."""
    message: Any = None
    try:
        message = from_json(line)
        jsonrpc_message_adapter.validate_python(message)
        if isinstance(message.get("params", {}), dict):
            return dict(message)
    except ValueError:
        pass
    request_id = message.get("id") if isinstance(message, dict) else None
    code = PARSE_ERROR if message is None else INVALID_REQUEST
    _emit_error(request_id, code, "not a JSON-RPC message: send one object, whose params are an object")
    return None


class _Bridge:
    def __init__(self, server: str | OnDemandServer, http: httpx2.AsyncClient) -> None:
        self._server, self._http = server, http
        self._url = server if isinstance(server, str) else ""
        # The older protocol's handshake, kept so that a restarted server can be greeted again.
        self._greeting: Message | None = None
        self._session: dict[str, str] = {}
        self._calls: dict[object, anyio.CancelScope] = {}

    async def run(self) -> None:
        async with anyio.create_task_group() as calls:
            async for line in anyio.wrap_file(sys.stdin.buffer):
                if not line.strip() or not (message := _parsed(line)):
                    continue
                if message.get("method") == "notifications/cancelled":
                    cancelled = str(message.get("params", {}).get("requestId"))
                    self._calls.get(cancelled, anyio.CancelScope()).cancel()
                if "id" in message and message.get("method") not in (None, "initialize"):
                    calls.start_soon(self._forward, message)
                else:
                    await self._forward(message)
            os._exit(0)

    async def _forward(self, message: Message) -> None:
        is_request = "id" in message and "method" in message
        key = str(message["id"]) if is_request else object()
        if message.get("method") == "initialize":
            self._greeting, self._session = message, {}
        try:
            with anyio.CancelScope() as self._calls[key]:
                await self._deliver(message)
        except (httpx2.HTTPError, ValueError, OSError) as error:
            remedy = None if isinstance(self._server, str) else f"call again, or read {self._server.log}"
            problem = MurError("E-NET-001", f"{self._url}: {str(error) or type(error).__name__}", remedy)
            print(problem, file=sys.stderr)
            if is_request:
                _emit_error(message["id"], INTERNAL_ERROR, str(problem))
        finally:
            self._calls.pop(key, None)

    async def _deliver(self, message: Message) -> None:
        if not isinstance(self._server, str):
            # A server that is leaving holds its lock a moment longer than its port. Nothing was sent to it.
            for _ in range(_LEAVING_TRIES):
                self._url = await anyio.to_thread.run_sync(self._server.url)
                with suppress(httpx2.ConnectError):
                    return await self._post(message)
                await anyio.sleep(_LEAVING_SECS)
        return await self._post(message)

    async def _post(self, message: Message, *, quiet: bool = False, again: bool = False) -> None:
        headers = self._headers(message)
        async with self._http.stream("POST", self._url, json=message, headers=headers) as response:
            if response.status_code == 404 and self._greeting and self._session and not (again or quiet):
                self._session = {}
                await self._post(self._greeting, quiet=True)
                await self._post({"jsonrpc": "2.0", "method": "notifications/initialized"}, quiet=True)
                return await self._post(message, again=True)
            if session := response.headers.get("mcp-session-id"):
                self._session["Mcp-Session-Id"] = session
            answered = "id" not in message or "method" not in message
            async for reply in _messages(response):
                if "method" not in reply:
                    answered, reply["id"] = True, message.get("id")
                if message is self._greeting and "result" in reply:
                    self._session["MCP-Protocol-Version"] = reply["result"]["protocolVersion"]
                if not quiet and ("method" in reply or "id" in message):
                    _emit(reply)
            if not answered:
                raise ValueError("the server closed the connection without an answer")
        return None

    def _headers(self, message: Message) -> dict[str, str]:
        params = message.get("params", {})
        meta = params.get("_meta")
        if not (version := isinstance(meta, dict) and meta.get(_VERSION_KEY)):
            return self._session
        name = params.get("name") or params.get("uri") or params.get("taskId")
        headers = {"MCP-Protocol-Version": version, "Mcp-Method": message.get("method"), "Mcp-Name": name}
        return {header: encode_header_value(str(value)) for header, value in headers.items() if value}


async def _messages(response: httpx2.Response) -> AsyncIterator[Any]:
    kind = response.headers.get("content-type", "")
    if kind.startswith("text/event-stream"):
        async for event in httpx2.EventSource(response, max_event_size=None):
            if event.data:
                yield event.json()
    elif (body := await response.aread()) and kind.startswith("application/json"):
        yield json.loads(body)
    elif response.is_error:
        raise ValueError(f"HTTP {response.status_code}: {quoted(response.text, 200)}")


def bridge(server: str | OnDemandServer) -> NoReturn:
    parts = urlsplit(server if isinstance(server, str) else "http://127.0.0.1")
    local = parts.hostname in LOOPBACK_HOSTS
    if not (parts.scheme == "https" or (local and parts.scheme == "http")):
        what = f"the token may not be sent to {quoted(server)}"
        raise MurError("E-NET-001", what, "use https, or http on loopback")
    token = None
    if isinstance(server, str):
        token = os.environ.get(TOKEN_VARIABLE)
        server = server if parts.path.strip("/") else f"{server.rstrip('/')}/mcp"
    if not (token or local):
        raise MurError("E-NET-001", "a server on another machine has its own token", f"set {TOKEN_VARIABLE}")
    token = token or ensure_token(Home.from_environment())
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    headers[CONNECTION_HEADER] = os.urandom(8).hex()
    http = httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(None, connect=5), trust_env=not local)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    anyio.run(_Bridge(server, http).run)
    raise AssertionError("the bridge leaves by os._exit")
