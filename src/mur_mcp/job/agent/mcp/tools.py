"""An MCP server's tools, as an agent's own."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.shared.exceptions import MCPError

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.mcp_servers import McpServer
from mur_mcp.errors import quoted
from mur_mcp.job.agent.masking import Mask, MaskedLog
from mur_mcp.job.agent.mcp.admission import filled_in
from mur_mcp.job.agent.mcp.connection import SESSION_ENDED, McpConnection, ServerLost
from mur_mcp.job.agent.recorder import AgentRecorder
from mur_mcp.job.agent.toolbox import Tool, Toolbox, ToolFailure, clipped
from mur_mcp.job.machine import Clock
from mur_mcp.models.client import ModelClient
from mur_mcp.models.messages import ToolSpec
from mur_mcp.records.text import fenced, one_line
from mur_mcp.sandbox.sandbox import Sandbox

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
