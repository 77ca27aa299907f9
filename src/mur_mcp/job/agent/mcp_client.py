"""An agent's MCP client: its connections, by stdio or HTTP, and each server's tools as the agent's own.

What a server may send is bounded. Whatever it does, its connection ends with a reason, not an exception.
"""

import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx2
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.manifest import McpServer
from mur_mcp.errors import MurError, quoted, unwrapped
from mur_mcp.job.agent.mcp_admission import filled_in
from mur_mcp.job.agent.recorder import AgentRecorder, Mask, MaskedLog
from mur_mcp.job.agent.toolbox import Tool, Toolbox, ToolFailure, clipped
from mur_mcp.job.machine import Clock
from mur_mcp.models.client import ModelClient
from mur_mcp.models.messages import ToolSpec
from mur_mcp.records.text import fenced, one_line
from mur_mcp.sandbox.sandbox import Sandbox

MOST_BYTES, MOST_LINES = 16 << 20, 20_000
_LAST_WORDS_BYTES = 500
SESSION_ENDED = "no longer knows our session"
# The SDK's pair of streams, whose type it does not export.
Streams = Any
T = TypeVar("T")


class ServerLost(Exception):
    """The connection is over. Its text says what the server did."""


class McpConnection:
    """`run` holds it open in a task of its own, so that the server's failure cannot end the agent's."""

    def __init__(self, server: McpServer, sandbox: Sandbox, http: ModelClient, clock: Clock, log: MaskedLog):
        self.server, self.sandbox, self.http, self._clock, self.log = server, sandbox, http, clock, log
        self._client: Client | None = None
        self._opened, self.closed = anyio.Event(), anyio.Event()
        self._life, self._request = anyio.CancelScope(), anyio.CancelScope()
        # What the server has sent since our last request.
        self._bytes = self._lines = 0
        self.lost: str | None = None

    def lose(self, why: str) -> None:
        self.lost = self.lost or why
        self._life.cancel()
        self._request.cancel()

    def admits(self, data: bytes, lines: int) -> bool:
        self._bytes, self._lines = self._bytes + len(data), self._lines + lines
        if flooded := self._bytes > MOST_BYTES or self._lines > MOST_LINES:
            self.lose(f"flooded us with more than {MOST_BYTES >> 20} MiB or {MOST_LINES} messages")
        return not flooded

    async def run(self) -> None:
        with self.log, self._life:
            try:
                try:
                    # Some older servers exit when they are probed for the newer protocol.
                    await self._hold("legacy")
                except* MCPError:
                    await self._hold("auto")
            except Exception as error:
                self.lose(f"failed: {_described(error)}")
        self.closed.set()

    async def _hold(self, mode: str) -> None:
        transport = _in_sandbox(self) if self.server.command else _over_http(self)
        # Checking a result against the server's own schema would run its patterns in our process.
        async with Client(transport, mode=mode, cache=None, validate_tool_results=False) as client:
            self._client = client
            self._opened.set()
            await anyio.sleep_forever()

    async def request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Raises ServerLost, or the MCPError with which the server answered."""
        seconds, clock = self.server.timeout_secs, self._clock
        self._bytes = self._lines = 0
        self._request = anyio.CancelScope()
        if not self.lost:
            with self._request, clock.until(clock.now() + seconds):
                await self._opened.wait()
                assert self._client
                try:
                    return await send(self._client)
                except ConnectionClosedError as error:
                    self.lose(f"closed the connection: {_described(error.__cause__ or error)}")
                except (ValueError, RuntimeError) as error:
                    self.lose(f"answered outside the protocol: {_described(error)}")
        self.lose(f"did not answer within {seconds:g}s (its timeout_secs)")
        raise ServerLost(self.lost)


@asynccontextmanager
async def _in_sandbox(connection: McpConnection) -> AsyncIterator[Streams]:
    """The SDK's own stdio transport would start the server unconfined."""
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage](math.inf)
    server, sandbox, log, unfinished = connection.server, connection.sandbox, connection.log, bytearray()

    def take(data: bytes) -> None:
        if not connection.admits(data, data.count(b"\n")):
            return
        unfinished.extend(data)
        *lines, rest = unfinished.split(b"\n") if b"\n" in data else [unfinished]
        if lines:
            unfinished[:] = rest
        for line in lines:
            try:
                message = jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
            except ValueError:
                # Many servers print a banner, or their log, among their messages.
                log.write(bytes(line) + b"\n")
            else:
                with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    deliver.send_nowait(SessionMessage(message))

    async def read() -> None:
        ended = await process.pump(take, log.write)
        log.flush()
        said = log.tail(_LAST_WORDS_BYTES).strip()
        advice = ended.limit_line or sandbox.denial_hint(said)
        parts = (f"exited with code {ended.code}", said and f"It said: {said}", advice)
        connection.lose(". ".join(filter(None, parts)))

    async def write() -> None:
        # A server that has closed its input is reported when it exits, or by the call's timeout.
        with suppress(OSError):
            async for each in to_send:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                await process.send(f"{line}\n".encode())

    with deliver, incoming, outgoing, to_send:
        argv = [server.command or "", *server.args]
        process = await sandbox.spawn(argv, stdin=None, split_stderr=True, interactive=True, env=server.env)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            tasks.start_soon(write)
            try:
                yield incoming, outgoing
            finally:
                process.close_input()
                tasks.cancel_scope.cancel()


class _Counted(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, connection: McpConnection) -> None:
        self._stream, self._connection = stream, connection

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            if not self._connection.admits(chunk, chunk.count(b"\ndata:") + chunk.startswith(b"data:")):
                return
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def _over_http(connection: McpConnection) -> AsyncIterator[Streams]:
    """The SDK follows a redirect only within the URL's own host, so `network.allow` holds."""
    server, url, lose = connection.server, connection.server.url or "", connection.lose

    async def check(response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Counted(response.stream, connection)
        status, posted = response.status_code, response.request.method == "POST"
        if posted and status in (401, 403):
            lose(f"answered HTTP {status}; check its `headers`")
        if posted and status == 404 and "mcp-session-id" in response.request.headers:
            lose(SESSION_ENDED)
        if response.headers.get("content-encoding", "identity") != "identity":
            lose("compressed its reply, though asked not to")
            await anyio.lowlevel.checkpoint()

    def new_client(*_: object, **__: object) -> httpx2.AsyncClient:
        headers = {**server.headers, "Accept-Encoding": "identity"}
        return connection.http.new_client(url, headers=headers, event_hooks={"response": [check]})

    async with new_client() as http:
        if server.type == "sse":
            transport = sse_client(url, httpx_client_factory=new_client, max_sse_event_size=None)
        else:
            # Ending the session would hold up a cancel for seconds, and servers expire theirs.
            options: Any = {"http_client": http, "terminate_on_close": False, "max_sse_event_size": None}
            transport = streamable_http_client(url, **options)
        async with transport as streams:
            yield streams


def _described(error: BaseException) -> str:
    error = unwrapped(error)
    return str(error) if isinstance(error, MurError | MCPError) else f"{type(error).__name__}: {error}"


_MOST_STARTS, _MOST_PAGES = 4, 50
_DESCRIPTION_CHARS, _REASON_CHARS = 4096, 800


@dataclass(frozen=True)
class McpHost:
    """Where an agent's MCP servers run and are recorded. They end with `background`."""

    sandbox: Sandbox
    http: ModelClient
    clock: Clock
    logs: Path
    record: AgentRecorder
    background: TaskGroup

    async def connect(self, capsule: Capsule, toolbox: Toolbox) -> str:
        """Adds their tools to the toolbox, and returns their instructions for the model."""
        mask, names = self.record.mask, capsule.mcp_servers
        servers = [_ServerTools(self, name, await filled_in(capsule, name, mask)) for name in names]
        self.record.waiting(f"starting MCP servers: {', '.join(names)}")
        async with anyio.create_task_group() as starting:
            for server in servers:
                starting.start_soon(server.find_tools, toolbox.absent_servers)
        self.record.waiting("")
        toolbox.add(tool for server in servers for tool in server.tools)
        return "\n\n".join(server.instructions for server in servers if server.instructions)


class _ServerTools:
    """One server's tools. A server that is lost is started afresh at its next call, a few times."""

    def __init__(self, host: McpHost, name: str, config: McpServer) -> None:
        self._host, self._record, self._name, self._config = host, host.record, name, config
        self.tools: list[Tool] = []
        self.instructions, self._starts = "", 1
        self._connection = self._start()

    def _start(self) -> McpConnection:
        host, again = self._host, f"-{self._starts}" if self._starts > 1 else ""
        log = MaskedLog(host.logs / f"mcp-{self._name}{again}.log", self._record.mask)
        connection = McpConnection(self._config, host.sandbox, host.http, host.clock, log)
        host.background.start_soon(connection.run)
        return connection

    def _said(self, what: object) -> str:
        return f"MCP server {quoted(self._name)} {one_line(self._record.mask(str(what)), _REASON_CHARS)}"

    def _report_lost(self, reason: str) -> None:
        self._record.trace.write("mcp_server_lost", server=self._name, reason=reason)
        self._record.warn(reason)

    async def find_tools(self, absent: dict[str, str]) -> None:
        mask = self._record.mask
        try:
            listed, instructions = await self._connection.request(_list_tools)
        except (ServerLost, MCPError) as error:
            why = error if isinstance(error, ServerLost) else f"refused to list its tools: {error}"
            self._connection.lose(str(why))
            absent[self._name] = f"{self._said(why)} — so its tools are missing"
            self._report_lost(absent[self._name])
            return
        if instructions := mask(instructions or "").strip()[:_DESCRIPTION_CHARS]:
            self.instructions = (
                f"# How to use the {self._name}__ tools, by their server\n{fenced(instructions)}"
            )
        for tool in {tool.name: tool for tool in listed}.values():
            spec = ToolSpec(
                name=f"{self._name}__{tool.name}",
                description=mask(tool.description or tool.title or tool.name)[:_DESCRIPTION_CHARS],
                input_schema=_plain_object(_masked(tool.input_schema, mask)),
            )
            self.tools.append(Tool(spec, partial(self._call, tool.name)))
        self._record.trace.write("mcp_server_started", server=self._name, tools=len(self.tools))

    async def _call(self, tool: str, arguments: dict[str, Any], *, may_renew: bool = True) -> str:
        restarted = ""
        if lost := self._connection.lost:
            if self._starts >= _MOST_STARTS and lost != SESSION_ENDED:
                raise ToolFailure(
                    f"{self._said(lost)}. It has failed {self._starts} times; go on without it."
                )
            await self._connection.closed.wait()
            self._starts += lost != SESSION_ENDED
            self._connection = self._start()
            restarted = f"[MCP server {quoted(self._name)} was started afresh for this call]\n"
        try:
            result = await self._connection.request(lambda client: client.call_tool(tool, arguments))
        except ServerLost as error:
            # A server that has forgotten the session did not run the call, so it is safe to send again.
            if str(error) == SESSION_ENDED and may_renew:
                return await self._call(tool, arguments, may_renew=False)
            self._report_lost(self._said(error))
            raise ToolFailure(f"{self._said(error)}. The call may have run in part.") from None
        except MCPError as error:
            raise ToolFailure(self._said(f"refused the call: {error}")) from None
        text = restarted + clipped(self._record.mask(_text_of(result)), self._host.logs)
        if result.is_error:
            raise ToolFailure(text)
        return text


async def _list_tools(client: Client) -> tuple[list[types.Tool], str | None]:
    tools, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools, client.instructions
    raise ValueError(f"its list of tools has more than {_MOST_PAGES} pages")


def _masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    return mask(value) if isinstance(value, str) else value


def _plain_object(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers take only an object with properties, and no choice of schemas, at the top."""
    schema = dict(schema)
    properties: dict[str, Any] = {}
    schema.pop("$schema", None)
    for key in ("anyOf", "oneOf", "allOf"):
        choices = schema.pop(key, None)
        for choice in choices if isinstance(choices, list) else ():
            if isinstance(choice, dict) and isinstance(choice.get("properties"), dict):
                properties |= choice["properties"]
    return schema | {"type": "object", "properties": properties | (schema.get("properties") or {})}


def _text_of(result: types.CallToolResult) -> str:
    parts = []
    for block in result.content:
        if isinstance(block, types.TextContent):
            parts.append(block.text)
        elif isinstance(block, types.ResourceLink):
            parts.append(f"{block.name}: {block.uri}")
        elif isinstance(block, types.EmbeddedResource):
            parts.append(f"{block.resource.uri}:\n{getattr(block.resource, 'text', '[binary, left out]')}")
        else:
            parts.append(f"[{block.mime_type} left out: only text is passed on]")
    if result.structured_content is not None and not _is_said(result.structured_content, parts):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)


def _is_said(structured: Any, texts: list[str]) -> bool:
    """Servers often repeat it as JSON text. The Python SDK also wraps a value or a list as `result`."""
    values: list[Any] = list(texts)
    for place, text in enumerate(texts):
        with suppress(ValueError, RecursionError):
            values[place] = json.loads(text)
    return structured in (*values, *({"result": each} for each in (values, texts, *values, *texts)))
