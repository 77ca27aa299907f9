"""An agent's tools: which are on offer, and running a call under its policy."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Sequence

from anyio.abc import TaskGroup

from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.job.agent.masking import Mask
from mur_mcp.job.agent.tools.files import file_tools
from mur_mcp.job.agent.tools.repetition import Repetition, signature
from mur_mcp.job.agent.tools.shell import ShellTools
from mur_mcp.job.agent.tools.team import team_tools
from mur_mcp.job.disk_usage import fingerprint
from mur_mcp.job.seam import Acted, Warned
from mur_mcp.job.session import CallRefused, Session
from mur_mcp.job.tool import Tool, ToolFailure
from mur_mcp.models import Message, ToolCall, ToolSpec
from mur_mcp.records.folder import elapsed_ms

__all__ = ["Toolbox", "signature"]

_TRACED_CHARS = 4096
# OpenAI refuses a request with more.
_MOST_TOOLS, _NAME_CHARS = 128, 64
_STOP_TOOL = "stop_background"


class Toolbox:
    """The offer never changes: a tool that is withdrawn stays in it, and is refused when it is called."""

    def __init__(self, session: Session, background: TaskGroup) -> None:
        self._session, self._background = session, background
        self.mask = Mask()
        self.shell = ShellTools(session, background, self.mask)
        self._tools: dict[str, Tool] = {}
        self._withdrawn: set[str] = set()
        # Why each MCP server that has no tools here could not be started.
        self._absent_servers: dict[str, str] = {}
        self._repetition = Repetition()
        capsule = session.capsule
        granted = {name for name in capsule.granted_tools if name != "post_message" or session.spec.in_fleet}
        commands = self.shell.tools()
        tools = [*file_tools(session), *team_tools(session), *commands]
        if any(artifact.role == "tool" for artifact in capsule.artifacts):
            from mur_mcp.job.artifacts import artifact_tools

            tools += artifact_tools(session)
        self._add({tool.spec.name: tool for tool in tools if tool.spec.name in granted}.values())
        if any(capsule.policy(command.spec.name) != "deny" for command in commands):
            self._add([self.shell.stop_tool()])

    async def connect(self) -> None:
        """Adds the tools of the capsule's MCP servers."""
        if not self._session.capsule.mcp_servers:
            return
        from mur_mcp.job.agent.mcp.tools import connect_servers

        tools, self._absent_servers = await connect_servers(self._session, self._background, self.mask)
        self._add(tools)
        if extra := [spec.name for spec in self._permitted()[_MOST_TOOLS:]]:
            what = (
                f"only {_MOST_TOOLS} tools are offered, so not {extra[0]} and the {len(extra) - 1} after it"
            )
            self._session.host.emit(Warned(f"{what} — deny those that the agent does not need"))

    def _add(self, tools: Iterable[Tool]) -> None:
        """Providers refuse a name such as `python3.12` or `g++`, and a long one."""
        for tool in tools:
            name = re.sub("[^A-Za-z0-9_-]", "_", tool.spec.name)
            if len(name) > _NAME_CHARS or name in self._tools:
                name = f"{name[: _NAME_CHARS - 7]}_{hashlib.sha256(tool.spec.name.encode()).hexdigest()[:6]}"
            self._tools[name] = tool

    def offered(self) -> list[ToolSpec]:
        return self._permitted()[:_MOST_TOOLS]

    def _permitted(self) -> list[ToolSpec]:
        policy = self._session.capsule.policy
        return [
            tool.spec.model_copy(update={"name": name})
            for name, tool in self._tools.items()
            if name == _STOP_TOOL or policy(tool.spec.name) != "deny"
        ]

    async def run(self, calls: Sequence[ToolCall], deliver: Callable[[Message], None]) -> None:
        """Runs one iteration's calls in order, delivering each result as it comes."""
        signatures = frozenset(signature(call.name, call.arguments) for call in calls)
        # Only repeated calls need a look at the files to tell whether they were progress.
        before = await self._files() if self._repetition.may_repeat(signatures) else None
        wrote, results = False, []
        for call in calls:
            started = time.monotonic()
            text, failed = await self._answer(call)
            results.append(text := self.mask(text) or "[no output]")
            deliver(Message(role="tool", text=text, tool_call_id=call.id, is_error=failed))
            wrote |= not failed and self._tools[call.name].advances
            await self._record(call, text, failed, elapsed_ms(started))
        advanced = not self._repetition.repeats(signatures, results) or wrote or before != await self._files()
        self._session.host.emit(Acted(signatures if advanced else frozenset(), advanced))

    async def _files(self) -> int:
        sandbox = self._session.sandbox
        return await self._session.machine.in_thread(fingerprint, sandbox.on_host(sandbox.cwd))

    async def _answer(self, call: ToolCall) -> tuple[str, bool]:
        try:
            return await self._call(call), False
        except Refusal as refusal:
            if not isinstance(refusal, CallRefused):
                self._session.approvals.note_refusal(call.name, "the capsule's grants")
            self._withdrawn.add(call.name)
            return f"{refusal}\n{call.name} is withdrawn for the rest of this turn.", True
        except (ToolFailure, MurError, ValueError) as failure:
            return str(failure), True
        except OSError as error:
            return f"{error.strerror or error}: {call.arguments.get('path', call.name)}", True

    async def _call(self, call: ToolCall) -> str:
        if call.name in self._withdrawn:
            raise ToolFailure(f"{call.name} was withdrawn; go on without it")
        if call.name not in self._tools:
            absent = (why for name, why in self._absent_servers.items() if call.name.startswith(f"{name}__"))
            choices = [spec.name for spec in self.offered()]
            raise ToolFailure(
                next(absent, f"there is no tool {quoted(call.name)}; {nearest(call.name, choices)}")
            )
        tool = self._tools[call.name]
        if call.name != _STOP_TOOL:
            await self._session.approvals.authorize(tool.spec.name, call.arguments)
        return await tool.run(call.arguments)

    async def _record(self, call: ToolCall, text: str, failed: bool, duration_ms: int) -> None:
        session, arguments = self._session, json.dumps(call.arguments)
        tracing = session.capsule.manifest.trace
        session.totals.tool_calls += 1
        facts = {
            "turn": session.totals.turns - 1,
            "tool_name": call.name,
            "input_bytes": len(arguments),
            "output_bytes": len(text.encode(errors="replace")),
            "duration_ms": duration_ms,
            "status": "error" if failed else "ok",
        }
        clipped = self.mask(arguments)[:_TRACED_CHARS]
        shown = call.arguments if clipped == arguments else clipped
        output = text if tracing.include_tool_output or tracing.capture == "content" else None
        session.trace.write(
            "tool_call", **facts, input=None if tracing.capture == "none" else shown, output=output
        )
        await session.fire("tool-call", **facts)
