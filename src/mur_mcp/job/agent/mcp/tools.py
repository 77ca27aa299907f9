"""An MCP server's tools, as an agent's own."""

import json
import os
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.shared.exceptions import MCPError

from mur_mcp.config.mcp_servers import McpServer
from mur_mcp.errors import quoted
from mur_mcp.job.agent.masking import Mask, MaskedLog
from mur_mcp.job.agent.mcp.admission import require_reachable, settings_of
from mur_mcp.job.agent.mcp.connection import Connection, Lost
from mur_mcp.job.seam import Noted, Warned
from mur_mcp.job.session import Session
from mur_mcp.job.tool import REPLY_BYTES, Tool, ToolFailure
from mur_mcp.models import ToolSpec
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import one_line

_MOST_STARTS, _MOST_PAGES = 4, 50
_DESCRIPTION_CHARS, _REASON_CHARS = 4096, 800


async def connect_servers(
    session: Session, background: TaskGroup, mask: Mask
) -> tuple[list[Tool], dict[str, str]]:
    """Their tools, and why each server that did not start has none. They end with `background`."""
    servers = []
    for name, config in session.capsule.mcp_servers.items():
        require_reachable(session.capsule, name, config)
        servers.append(
            _Server(session, background, mask, name, config, await settings_of(name, config, mask))
        )
    session.host.emit(Noted(activity=f"starting MCP servers: {', '.join(each.name for each in servers)}"))
    async with anyio.create_task_group() as starting:
        for server in servers:
            starting.start_soon(server.find_tools)
    session.host.emit(Noted(activity=""))
    absent = {server.name: server.absent for server in servers if server.absent}
    for why in absent.values():
        session.host.emit(Warned(why))
    return [tool for server in servers for tool in server.tools], absent


class _Server:
    """One that is lost is started afresh at its next call, a few times."""

    def __init__(
        self,
        session: Session,
        background: TaskGroup,
        mask: Mask,
        name: str,
        config: McpServer,
        settings: dict[str, str],
    ) -> None:
        self._session, self._background, self._mask = session, background, mask
        self.name, self._config, self._settings = name, config, settings
        self.tools: list[Tool] = []
        self.absent = ""
        self._starts = 0
        self._connection = self._start()

    def _start(self) -> Connection:
        self._starts += 1
        again = f"-{self._starts}" if self._starts > 1 else ""
        log = MaskedLog(self._session.folder.logs / f"mcp-{self.name}{again}.log", self._mask)
        connection = Connection(self._session, self._config, self._settings, log)

        async def run() -> None:
            with log:
                await connection.run()

        self._background.start_soon(run)
        return connection

    def _said(self, what: object) -> str:
        return f"MCP server {quoted(self.name)} {one_line(self._mask(str(what)), _REASON_CHARS)}"

    async def find_tools(self) -> None:
        try:
            listed = await self._connection.request(_list_tools)
        except (Lost, MCPError) as error:
            why = error if isinstance(error, Lost) else f"refused to list its tools: {error}"
            self._connection.lose(str(why))
            self.absent = f"{self._said(why)} — so its tools are missing"
            self._session.trace.write("mcp_server_lost", server=self.name, reason=self.absent)
            return
        for tool in {tool.name: tool for tool in listed}.values():
            spec = ToolSpec(
                name=f"{self.name}__{tool.name}",
                description=self._mask(tool.description or tool.title or tool.name)[:_DESCRIPTION_CHARS],
                input_schema=_plain_object(_masked(tool.input_schema, self._mask)),
            )
            self.tools.append(Tool(spec, partial(self._call, tool.name)))
        self._session.trace.write("mcp_server_started", server=self.name, tools=len(self.tools))

    async def _call(self, tool: str, arguments: dict[str, Any]) -> str:
        restarted = ""
        if lost := self._connection.lost:
            if self._starts >= _MOST_STARTS:
                raise ToolFailure(
                    f"{self._said(lost)}. It has failed {self._starts} times; go on without it."
                )
            await self._connection.closed.wait()
            self._connection = self._start()
            restarted = f"[MCP server {quoted(self.name)} was started afresh for this call]\n"
        try:
            result = await self._connection.request(lambda client: client.call_tool(tool, arguments))
        except Lost as error:
            self._session.trace.write("mcp_server_lost", server=self.name, reason=self._said(error))
            self._session.host.emit(Warned(self._said(error)))
            raise ToolFailure(f"{self._said(error)}. The call may have run in part.") from None
        except MCPError as error:
            raise ToolFailure(self._said(f"refused the call: {error}")) from None
        text = restarted + self._clipped(self._mask(_text_of(result)))
        if result.is_error:
            raise ToolFailure(text)
        return text

    def _clipped(self, text: str) -> str:
        if len(text.encode(errors="replace")) <= REPLY_BYTES:
            return text
        with OutputLog(self._session.folder.logs / f"tool-{os.urandom(6).hex()}.log") as whole:
            whole.write_text(text)
            return whole.clipped(REPLY_BYTES)


async def _list_tools(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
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
    if result.structured_content is not None and not any(parts):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)
