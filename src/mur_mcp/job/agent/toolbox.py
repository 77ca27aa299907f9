"""An agent's tools: what one is, which are on offer, and running a call under its policy."""

import hashlib
import json
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from mur_mcp.config.units import problem_text
from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.job.agent.recorder import AgentRecorder
from mur_mcp.job.seam import Acted
from mur_mcp.job.session import Approvals, CallRefused
from mur_mcp.models.messages import Message, ToolCall, ToolSpec
from mur_mcp.records.folder import elapsed_ms
from mur_mcp.records.logs import OutputLog

# The most that a tool's answer adds to the conversation.
REPLY_BYTES = 16 * 1024


class Ran(NamedTuple):
    """The answer of a tool that ran a process."""

    text: str
    exit_code: int
    failed: bool = False


class ToolFailure(Exception):
    """The call failed; the model is told why, and goes on."""


@dataclass(frozen=True)
class Tool:
    """What the model is told of a tool, and what runs a call to it."""

    spec: ToolSpec
    run: Callable[[dict[str, Any]], Awaitable[str | Ran]]
    # A call that succeeds is progress even when it repeats the last one.
    advances: bool = False


A = TypeVar("A", bound=BaseModel)


def typed_tool(
    name: str,
    description: str,
    model: type[A],
    run: Callable[[A], Awaitable[str | Ran]],
    *,
    advances: bool = False,
) -> Tool:
    async def validate_and_run(arguments: dict[str, Any]) -> str | Ran:
        try:
            parsed = model.model_validate(arguments)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise ToolFailure(f"bad argument '{key}': {problem_text(error)}") from None
        return await run(parsed)

    spec = ToolSpec(name=name, description=description, input_schema=_schema(model))
    return Tool(spec, validate_and_run, advances)


@cache
def _schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema()
    for part in (schema, *schema["properties"].values()):
        del part["title"]
    return schema


def clipped(text: str, logs: Path) -> str:
    """A long answer's two ends, with the path of a log that holds all of it."""
    if len(text.encode(errors="replace")) <= REPLY_BYTES:
        return text
    with OutputLog(logs / f"tool-{os.urandom(6).hex()}.log") as whole:
        whole.write_text(text)
        return whole.clipped(REPLY_BYTES)


_REMEMBERED_STEPS = 1024
# Names that we make up afresh for each call's log.
_FRESH_NAME = re.compile("(wrk_|tool-)[0-9a-f]{12}")

Calls = frozenset[str]
# A number that changes when a file of the work folder does.
Fingerprint = Callable[[], Awaitable[int]]


def signature(name: str, arguments: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()[:16]


class Repetition:
    """Remembers which calls have followed which, and with what results.

    Running the tests again after a new edit is no cycle, so a step counts with the one before it.
    """

    def __init__(self) -> None:
        self._last: Calls = frozenset()
        self._results: dict[tuple[Calls, Calls], int] = {}

    def may_repeat(self, calls: Calls) -> bool:
        return calls <= self._last or (self._last, calls) in self._results

    def repeats(self, calls: Calls, results: Iterable[str]) -> bool:
        """Whether these were the last calls again, or came round again with the same results."""
        step, outcome = (self._last, calls), hash(frozenset(_FRESH_NAME.sub("", text) for text in results))
        repeated = calls <= self._last or self._results.get(step) == outcome
        self._results.pop(step, None)
        self._results[step], self._last = outcome, calls
        if len(self._results) > _REMEMBERED_STEPS:
            del self._results[next(iter(self._results))]
        return repeated


# OpenAI refuses a request with more.
_MOST_TOOLS, _NAME_CHARS = 128, 64
STOP_TOOL = "stop_background"


class Toolbox:
    """The offer never changes: a tool that is withdrawn stays in it, and is refused when it is called."""

    def __init__(
        self, own: list[Tool], approvals: Approvals, record: AgentRecorder, files: Fingerprint
    ) -> None:
        self._approvals, self._record, self._files = approvals, record, files
        self._tools: dict[str, Tool] = {}
        self._withdrawn: set[str] = set()
        # Why each MCP server that has no tools here could not be started.
        self.absent_servers: dict[str, str] = {}
        self._repetition = Repetition()
        granted = (*approvals.capsule.granted_tools, STOP_TOOL)
        self.add({tool.spec.name: tool for tool in own if tool.spec.name in granted}.values())

    def add(self, tools: Iterable[Tool]) -> None:
        for tool in tools:
            # Providers refuse a name such as `python3.12` or `g++`, and a long one.
            name = re.sub("[^A-Za-z0-9_-]", "_", tool.spec.name)
            if len(name) > _NAME_CHARS or name in self._tools:
                name = f"{name[: _NAME_CHARS - 7]}_{hashlib.sha256(tool.spec.name.encode()).hexdigest()[:6]}"
            self._tools[name] = tool
        if extra := [spec.name for spec in self._permitted()[_MOST_TOOLS:]]:
            what = f"only {_MOST_TOOLS} tools are offered, so not {extra[0]} and {len(extra) - 1} after it"
            self._record.warn(f"{what} — deny those that the agent does not need")

    def offered(self) -> list[ToolSpec]:
        return self._permitted()[:_MOST_TOOLS]

    def _permitted(self) -> list[ToolSpec]:
        policy = self._approvals.capsule.policy
        return [
            tool.spec.model_copy(update={"name": name})
            for name, tool in self._tools.items()
            if name == STOP_TOOL or policy(tool.spec.name) != "deny"
        ]

    async def run(self, calls: Sequence[ToolCall], deliver: Callable[[Message], None]) -> None:
        """Runs one iteration's calls in order, delivering each result as it comes."""
        signatures = frozenset(signature(call.name, call.arguments) for call in calls)
        # Only repeated calls need a look at the files to tell whether they were progress.
        before = await self._files() if self._repetition.may_repeat(signatures) else None
        wrote, results = False, []
        for call in calls:
            started = time.monotonic()
            answer, failed = await self._answer(call)
            text, code, failed = answer if isinstance(answer, Ran) else (answer, None, failed)
            results.append(text := self._record.mask(text) or "[no output]")
            result = Message(role="tool", text=text, tool_call_id=call.id, is_error=failed, exit_code=code)
            deliver(result)
            wrote |= not failed and self._tools[call.name].advances
            await self._record.called(call, result, elapsed_ms(started))
        advanced = not self._repetition.repeats(signatures, results) or wrote or before != await self._files()
        self._record.emit(Acted(signatures if advanced else frozenset(), advanced))

    async def _answer(self, call: ToolCall) -> tuple[str | Ran, bool]:
        try:
            return await self._call(call), False
        except Refusal as refusal:
            if not isinstance(refusal, CallRefused):
                self._approvals.note_refusal(call.name, "the capsule's grants")
            self._withdrawn.add(call.name)
            return f"{refusal}\n{call.name} is withdrawn for the rest of this turn.", True
        except (ToolFailure, MurError, ValueError) as failure:
            return str(failure), True
        except OSError as error:
            return f"{error.strerror or error}: {call.arguments.get('path', call.name)}", True

    async def _call(self, call: ToolCall) -> str | Ran:
        if call.name in self._withdrawn:
            raise ToolFailure(f"{call.name} was withdrawn; go on without it")
        if call.name not in self._tools:
            absent = (why for name, why in self.absent_servers.items() if call.name.startswith(f"{name}__"))
            meant = nearest(call.name, [spec.name for spec in self.offered()])
            raise ToolFailure(next(absent, f"there is no tool {quoted(call.name)}; {meant}"))
        tool = self._tools[call.name]
        if call.name != STOP_TOOL:
            await self._approvals.authorize(tool.spec.name, call.arguments)
        return await tool.run(call.arguments)
