"""One connection to one MCP server, by stdio or HTTP, bounded in what the server may send.

Whatever the server does, the connection ends with a reason and not with an exception.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio
import httpx2
from mcp import Client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from mur_mcp.config.mcp_servers import McpServer
from mur_mcp.errors import MurError, unwrapped
from mur_mcp.job.agent.masking import MaskedLog
from mur_mcp.job.machine import Clock
from mur_mcp.models.client import ModelClient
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
