"""The two ways to an MCP server, each bounded in what it lets the server send."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from mur_mcp.config.mcp_servers import McpServer
from mur_mcp.config.models import LOOPBACK_HOSTS
from mur_mcp.job.agent.masking import MaskedLog
from mur_mcp.models.connections import Connections
from mur_mcp.sandbox import Sandbox

MOST_BYTES, MOST_LINES = 16 << 20, 20_000
_LAST_WORDS_BYTES = 500
# The SDK's pair of streams, whose type it does not export.
Streams = Any


class Allowance:
    """What a server may still send before our next request. Past it, the server is lost."""

    def __init__(self, lose: Callable[[str], None]) -> None:
        self._lose = lose
        self._bytes = self._lines = 0

    def renew(self) -> None:
        self._bytes = self._lines = 0

    def admits(self, data: bytes, lines: int) -> bool:
        self._bytes, self._lines = self._bytes + len(data), self._lines + lines
        if self._bytes <= MOST_BYTES and self._lines <= MOST_LINES:
            return True
        self._lose(f"flooded us with more than {MOST_BYTES >> 20} MiB or {MOST_LINES} messages")
        return False


@asynccontextmanager
async def in_sandbox(
    sandbox: Sandbox,
    argv: list[str],
    env: dict[str, str],
    log: MaskedLog,
    allowance: Allowance,
    lose: Callable[[str], None],
) -> AsyncIterator[Streams]:
    """The SDK's own stdio transport would start the server unconfined."""
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage](math.inf)
    unfinished = bytearray()

    def take(data: bytes) -> None:
        if not allowance.admits(data, data.count(b"\n")):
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
        lose(". ".join(filter(None, (f"exited with code {ended.code}", said and f"It said: {said}", advice))))

    async def write() -> None:
        # A server that has closed its input is reported when it exits, or by the call's timeout.
        with suppress(OSError):
            async for each in to_send:
                await process.send(
                    each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
                )

    with deliver, incoming, outgoing, to_send:
        process = await sandbox.spawn(argv, stdin=None, split_stderr=True, interactive=True, env=env)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            tasks.start_soon(write)
            try:
                yield incoming, outgoing
            finally:
                process.close_input()
                tasks.cancel_scope.cancel()


class _Counted(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, allowance: Allowance) -> None:
        self._stream, self._allowance = stream, allowance

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            if not self._allowance.admits(chunk, chunk.count(b"\ndata:") + chunk.startswith(b"data:")):
                return
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def over_http(
    connections: Connections,
    server: McpServer,
    headers: dict[str, str],
    allowance: Allowance,
    lose: Callable[[str], None],
) -> AsyncIterator[Streams]:
    """The SDK follows a redirect only within the URL's own host, so `network.allow` holds."""
    assert server.url

    async def check(response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Counted(response.stream, allowance)
        if response.status_code in (401, 403) and response.request.method == "POST":
            lose(f"answered HTTP {response.status_code}; check its `headers`")
        if response.headers.get("content-encoding", "identity") != "identity":
            lose("compressed its reply, though asked not to")
            await anyio.lowlevel.checkpoint()

    def new_client(*_: object, **__: object) -> httpx2.AsyncClient:
        return connections.new_client(
            direct=urlsplit(server.url or "").hostname in LOOPBACK_HOSTS,
            headers={**headers, "Accept-Encoding": "identity"},
            event_hooks={"response": [check]},
        )

    if server.type == "sse":
        async with sse_client(
            server.url, httpx_client_factory=new_client, max_sse_event_size=None
        ) as streams:
            yield streams
    else:
        # Ending the session would hold up a cancel for seconds, and servers expire theirs.
        async with (
            new_client() as http,
            streamable_http_client(
                server.url, http_client=http, terminate_on_close=False, max_sse_event_size=None
            ) as streams,
        ):
            yield streams
