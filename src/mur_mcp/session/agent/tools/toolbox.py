"""An agent's tools: which are on offer, and running a call under its policy."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from anyio.abc import TaskGroup

from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.llm import Message, ToolCall, ToolSpec
from mur_mcp.session.agent.tools.files import file_tools
from mur_mcp.session.agent.tools.shell import ShellTools
from mur_mcp.session.agent.tools.team import team_tools
from mur_mcp.session.approval import authorize
from mur_mcp.session.disk_usage import fingerprint
from mur_mcp.session.records.trace import elapsed_ms
from mur_mcp.session.seam import Acted
from mur_mcp.session.session import Session
from mur_mcp.session.tool import ToolFailure

_TRACED_CHARS = 4096


def signature(name: str, arguments: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()[:16]


def _wire_name(name: str) -> str:
    """Providers refuse a name such as `python3.12` or `g++`."""
    return re.sub("[^A-Za-z0-9_-]", "_", name)[:64]


class Toolbox:
    def __init__(self, session: Session, background: TaskGroup) -> None:
        self._session = session
        self.shell = ShellTools(session, background)
        capsule = session.capsule
        granted = {name for name in capsule.granted_tools if name != "post_message" or session.spec.in_fleet}
        tools = [*file_tools(session), *team_tools(session), *self.shell.tools()]
        if any(artifact.role == "tool" for artifact in capsule.artifacts):
            from mur_mcp.session.artifacts import artifact_tools

            tools += artifact_tools(session)
        self._tools = {_wire_name(tool.spec.name): tool for tool in tools if tool.spec.name in granted}
        self._withdrawn: set[str] = set()
        self._last_calls: frozenset[str] = frozenset()

    def offered(self) -> list[ToolSpec]:
        policy = self._session.capsule.policy
        specs = [
            tool.spec.model_copy(update={"name": name})
            for name, tool in self._tools.items()
            if name not in self._withdrawn and policy(tool.spec.name) != "deny"
        ]
        return [*specs, self.shell.stop_tool().spec] if self.shell.background else specs

    async def run(self, calls: Sequence[ToolCall], deliver: Callable[[Message], None]) -> None:
        """Runs one iteration's calls in order, delivering each result as it comes."""
        session = self._session
        signatures = frozenset(signature(call.name, call.arguments) for call in calls)
        # Only repeated calls need a look at the files to tell whether they were progress.
        repeated, self._last_calls = signatures <= self._last_calls, signatures
        before = await session.machine.in_thread(fingerprint, session.sandbox.cwd) if repeated else None
        advanced = False
        for call in calls:
            started = time.monotonic()
            text, failed = await self._answer(call)
            deliver(Message(role="tool", text=text, tool_call_id=call.id, is_error=failed))
            advanced |= not failed and call.name in self._tools and self._tools[call.name].advances
            await self._record(call, text, failed, elapsed_ms(started))
        if repeated and not advanced:
            advanced = before != await session.machine.in_thread(fingerprint, session.sandbox.cwd)
        session.host.emit(Acted(signatures, advanced))

    async def _answer(self, call: ToolCall) -> tuple[str, bool]:
        try:
            return await self._call(call), False
        except Refusal as refusal:
            self._withdrawn.add(call.name)
            return f"{refusal}\n{call.name} is withdrawn for the rest of this turn.", True
        except (ToolFailure, MurError, ValueError) as failure:
            return str(failure), True
        except OSError as error:
            return f"{error.strerror or error}: {call.arguments.get('path', call.name)}", True

    async def _call(self, call: ToolCall) -> str:
        if call.name == "stop_background":
            return await self.shell.stop_tool().run(call.arguments)
        if call.name in self._withdrawn:
            raise ToolFailure(f"{call.name} was withdrawn; go on without it")
        if call.name not in self._tools:
            choices = [spec.name for spec in self.offered()]
            raise ToolFailure(f"there is no tool {quoted(call.name)}; {nearest(call.name, choices)}")
        tool = self._tools[call.name]
        await authorize(self._session, tool.spec.name, call.arguments)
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
        shown = call.arguments if len(arguments) <= _TRACED_CHARS else arguments[:_TRACED_CHARS]
        output = text if tracing.include_tool_output or tracing.capture == "content" else None
        session.trace.write(
            "tool_call", **facts, input=None if tracing.capture == "none" else shown, output=output
        )
        await session.fire("tool-call", **facts)
