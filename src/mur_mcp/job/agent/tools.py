"""An agent's own tools: files, commands, its caller and fleet, sub-capsules and artifacts.

The sandbox opens every file, so the file tools are confined as processes are. A command that outlasts the
grace period goes on in the background.
"""

import codecs
import json
import os
import re
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from pydantic import BaseModel, Field

from mur_mcp.config.capabilities import SHELLS
from mur_mcp.config.capsule import Artifact, Capsule
from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.job.agent.recorder import AgentRecorder, MaskedLog
from mur_mcp.job.agent.toolbox import REPLY_BYTES, STOP_TOOL, Ran, Tool, ToolFailure, clipped, typed_tool
from mur_mcp.job.artifacts import Artifacts
from mur_mcp.job.commands import Commands, advice_on, shell_argv, split_words
from mur_mcp.job.machine import Clock
from mur_mcp.job.seam import Acted, JobHost, Posted, Settlement
from mur_mcp.job.session import own_files, with_its_programs
from mur_mcp.models.messages import ToolSpec
from mur_mcp.process.process import Exit
from mur_mcp.records.folder import JobFolder, elapsed_ms
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import fenced
from mur_mcp.sandbox.sandbox import Sandbox

_EDITABLE_BYTES = 8 << 20
# As many as git looks at, to call a file binary.
_SNIFFED_BYTES = 8000


class _ReadFile(BaseModel):
    path: str
    offset: int = Field(default=0, ge=0, lt=2**62, description="Byte to start at")


class _WriteFile(BaseModel):
    path: str
    content: str


class _EditFile(BaseModel):
    path: str
    old_string: str = Field(min_length=1, description="Must occur exactly once")
    new_string: str


def file_tools(sandbox: Sandbox, in_thread: Callable[..., Awaitable[str]]) -> list[Tool]:
    read, write, edit = (partial(in_thread, work, sandbox) for work in (_read, _write, _edit))
    return [
        typed_tool("read_file", "Read a text file.", _ReadFile, read),
        typed_tool("write_file", "Create or replace a file.", _WriteFile, write, advances=True),
        typed_tool("edit_file", "Replace one piece of text in a file.", _EditFile, edit, advances=True),
    ]


def _require_text(start: bytes, path: str) -> None:
    if b"\0" in start[:_SNIFFED_BYTES]:
        raise ToolFailure(f"{path} holds NUL bytes, so it is binary or UTF-16; use od or iconv on it")


def _read(sandbox: Sandbox, call: _ReadFile) -> str:
    with sandbox.open_file(call.path, "r") as file:
        file.seek(call.offset)
        data = file.read(REPLY_BYTES)
        more, size = bool(file.read(1)), file.seek(0, os.SEEK_END)
    if not data:
        return f"[the file ends at byte {size}]" if size else "[the file is empty]"
    _require_text(b"" if call.offset else data, call.path)
    text, used = codecs.utf_8_decode(data, "surrogateescape", not more)
    text = as_shown(text)
    return f"{text}\n[more follows: call again with offset {call.offset + used}]" if more else text


def _store(sandbox: Sandbox, path: str, content: bytes, before: bytes | None) -> None:
    """Writes in place, which keeps the file's mode and its links. A full disk gets `before` back."""
    limit = sandbox.spec.capabilities.resources.max_file_size_bytes
    if len(content) > limit:
        raise ToolFailure(f"resource_limit: max_file_size_bytes — {len(content)} bytes is over {limit}")
    file = sandbox.open_file(path, "w")
    try:
        with file:
            file.write(content)
    except OSError:
        if before is not None:
            with sandbox.open_file(path, "w") as file:
                file.write(before)
        raise


def _whole(sandbox: Sandbox, path: str) -> bytes:
    with sandbox.open_file(path, "r") as file:
        content = file.read(_EDITABLE_BYTES + 1)
    if len(content) > _EDITABLE_BYTES:
        raise ToolFailure(f"{path} is over {_EDITABLE_BYTES >> 20} MiB; change it with a command instead")
    return content


def _write(sandbox: Sandbox, call: _WriteFile) -> str:
    before, content = None, call.content.encode()
    with suppress(OSError, Refusal, ToolFailure):
        before = _whole(sandbox, call.path)
    _store(sandbox, call.path, content, before)
    said = f"Wrote {len(content)} bytes to {call.path}."
    if before and b"\r\n" in before and b"\n" in content and b"\r\n" not in content:
        said += " It had CRLF line endings, and now has LF; edit_file would have kept them."
    return said


def _edit(sandbox: Sandbox, call: _EditFile) -> str:
    before = _whole(sandbox, call.path)
    try:
        content = replaced(before, call.old_string, call.new_string)
    except ToolFailure as failure:
        _require_text(before, call.path)
        raise ToolFailure(f"{call.path}: {failure}") from None
    if content == before:
        raise ToolFailure(f"{call.path}: old_string and new_string are the same, so nothing changed")
    _store(sandbox, call.path, content, before)
    return f"Edited {call.path}."


_UNREADABLE = "\ufffd"
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def as_shown(text: str) -> str:
    """One replacement character for each byte that `surrogateescape` found not to be UTF-8."""
    return _STRAY_BYTE.sub(_UNREADABLE, text)


def replaced(content: bytes, old: str, new: str) -> bytes:
    """A newline in `old` matches either line ending, and `new` gets the one that is used there."""
    text = content.decode("utf-8", "surrogateescape")
    start, end = _only_place(text, old)
    # Whoever writes a carriage return means it.
    if "\r" not in old + new:
        line_end = text.find("\n", start)
        line_end = text.rfind("\n") if line_end < 0 else line_end
        new = new.replace("\n", "\r\n") if line_end > 0 and text[line_end - 1] == "\r" else new
    new = _with_stray_bytes(new, text[start:end])
    if start == 0 and text.startswith("\ufeff") and not new.startswith("\ufeff"):
        new = f"\ufeff{new}"
    return (text[:start] + new + text[end:]).encode("utf-8", "surrogateescape")


def _only_place(text: str, old: str) -> tuple[int, int]:
    lines = [text] if "\r" in old and old in text else text.split("\r\n")
    if len(lines) > 1:
        old = old.replace("\r\n", "\n")
    plain = as_shown("\n".join(lines))
    start = plain.find(old)
    if start < 0:
        loosely = old.strip() and "".join(old.split()) in "".join(plain.split())
        hint = "it differs from the file in spaces, tabs or line breaks" if loosely else "read the file again"
        raise ToolFailure(f"old_string occurs 0 times; {hint}")
    if plain.find(old, start + 1) >= 0:
        count = max(2, plain.count(old))
        raise ToolFailure(f"old_string occurs {count} times; give text that occurs exactly once")
    # Where in `plain` a carriage return was left out.
    shortened = [after - 1 for after in accumulate(len(line) + 1 for line in lines[:-1])]
    end = start + len(old)
    return start + bisect_left(shortened, start), end + bisect_left(shortened, end)


def _with_stray_bytes(new: str, was: str) -> str:
    """Puts back the bytes that the model could only copy as replacement characters."""
    if _UNREADABLE not in new or not _STRAY_BYTE.search(was):
        return new
    originals, parts = re.findall("[\ufffd\udc80-\udcff]", was), new.split(_UNREADABLE)
    if len(originals) != len(parts) - 1:
        raise ToolFailure(
            f"each {_UNREADABLE} stands for a byte that is not UTF-8; copy all of old_string's, or none"
        )
    return "".join(part + original for part, original in zip(parts, [*originals, ""], strict=True))


class _CommandLine(BaseModel):
    command: str


class _WorkId(BaseModel):
    work_id: str


@dataclass
class _Work:
    binary: str
    line: str
    id: str = field(default_factory=lambda: f"wrk_{os.urandom(6).hex()}")
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)
    outcome: str | Ran | MurError = ""


@dataclass
class ShellTools:
    """An agent's commands, and those of them that still run."""

    capsule: Capsule
    commands: Commands
    logs: Path
    clock: Clock
    record: AgentRecorder
    tasks: TaskGroup
    _background: dict[str, _Work] = field(default_factory=dict)
    _notes: list[str] = field(default_factory=list)
    _noted: anyio.Event = field(default_factory=anyio.Event)

    def tools(self) -> list[Tool]:
        tools = []
        for binary in self.capsule.manifest.capabilities.shell.allow:
            about = (
                f"Run a {binary} command line." if binary in SHELLS else f"Run {binary}; give its arguments."
            )
            tools.append(typed_tool(binary, about, _CommandLine, partial(self._call, binary)))
        if any(self.capsule.policy(tool.spec.name) != "deny" for tool in tools):
            tools.append(typed_tool(STOP_TOOL, "End a background command.", _WorkId, self._stop))
        return tools

    def take_notes(self) -> list[str]:
        """Completion messages that the model has not seen."""
        notes, self._notes, self._noted = self._notes, [], anyio.Event()
        return notes

    async def wait_for_note(self) -> bool:
        """False if nothing more will come."""
        if self._background:
            await self._noted.wait()
        return bool(self._notes)

    async def _call(self, binary: str, call: _CommandLine) -> str | Ran:
        work = _Work(binary, call.command)
        if binary in SHELLS:
            argv = shell_argv(binary, call.command)
        else:
            words = split_words(call.command)
            argv = words if words[:1] == [binary] else [binary, *words]
        self.tasks.start_soon(self._run, work, argv)
        grace, clock = self.capsule.manifest.lifecycle.shell_grace_secs, self.clock
        with clock.until(clock.now() + grace):
            await work.ended.wait()
        if isinstance(work.outcome, MurError):
            raise work.outcome
        if work.ended.is_set():
            return work.outcome
        self._background[work.id] = work
        self._trace("shell_detached", work, grace_ms=round(grace * 1000))
        return (
            f"$ {work.line}\nStill running after {grace:g}s, so it goes on in the background.\n"
            f"work_id: {work.id}\noutput: {self.logs / work.id}.log\nYou will be told when it ends. "
            "End your turn to wait for it, or call stop_background if you no longer need it."
        )

    async def _run(self, work: _Work, argv: list[str]) -> None:
        started, logs = time.monotonic(), self.logs
        with (
            MaskedLog(logs / f"{work.id}.log", self.record.mask) as stdout,
            MaskedLog(logs / f"{work.id}.err.log", self.record.mask) as stderr,
            work.scope,
        ):
            try:
                ended = await self.commands.run(argv, work.line, stdout, stderr)
            except MurError as error:
                work.outcome = error
                self._note(work, f"work_id: {work.id}\nstatus: error\n{error}")
            except anyio.get_cancelled_exc_class():
                self._trace("shell_abandoned", work, running_ms=elapsed_ms(started))
                raise
            else:
                stdout.flush()
                stderr.flush()
                self._finish(work, ended, stdout, stderr, elapsed_ms(started))
        work.ended.set()

    def _finish(self, work: _Work, ended: Exit, stdout: OutputLog, stderr: OutputLog, ms: int) -> None:
        advice = advice_on(self.commands.sandbox, ended, stderr if stderr.total else stdout)
        advice = f"\n{advice}" if advice else ""
        if work.id not in self._background:
            errors = stderr.clipped(max(REPLY_BYTES // 2, REPLY_BYTES - stdout.total))
            shown = stdout.clipped(max(REPLY_BYTES // 2, REPLY_BYTES - stderr.total))
            streams = f"Stdout:\n{fenced(shown)}\nStderr:\n{fenced(errors)}"
            work.outcome = Ran(f"$ {work.line}\nExit code: {ended.code}\n{streams}{advice}", ended.code)
            return
        facts = {"status": "error" if ended.code else "ok", "exit_code": ended.code, "duration_ms": ms}
        self._trace("shell_completed", work, **facts, output_path=stdout.path, output_bytes=stdout.total)
        lines = [f"{key}: {value}" for key, value in {"work_id": work.id, **facts}.items()]
        for name, log in (("output", stdout), ("stderr", stderr)):
            lines.append(f"{name}: {log.path} ({log.total} bytes)")
        self._note(work, "\n".join(lines) + advice)

    def _note(self, work: _Work, text: str) -> None:
        if self._background.pop(work.id, None):
            self._notes.append(f"A background command has ended.\n{text}")
            self._noted.set()
            self.record.emit(Acted(frozenset(), advanced=True))

    async def _stop(self, call: _WorkId) -> str:
        work = self._background.pop(call.work_id, None)
        if work is None:
            raise ToolFailure(f"no such command is running; {nearest(call.work_id, self._background)}")
        work.scope.cancel()
        await work.ended.wait()
        return f"Ended {work.id}."

    def _trace(self, event: str, work: _Work, **more: object) -> None:
        self.record.trace.write(event, work_id=work.id, binary=work.binary, command=work.line[:4096], **more)


class _Prompt(BaseModel):
    prompt: str


class _Post(BaseModel):
    text: str


class _Spawn(BaseModel):
    capsule: str
    task: str


class _RunFleet(BaseModel):
    fleet: str
    goal: str = Field(default="", description="Empty: the fleet loops on its own goal")


def team_tools(host: JobHost, ask: Callable[[str], Awaitable[str]], cwd: Path, in_fleet: bool) -> list[Tool]:
    async def post(call: _Post) -> str:
        host.emit(Posted(call.text))
        return "Posted."

    async def run_fleet(call: _RunFleet) -> str:
        return await host.run_fleet(call.fleet, call.goal or None, cwd)

    return [
        typed_tool(
            "request_input", "Ask your caller a question, and wait.", _Prompt, lambda c: ask(c.prompt)
        ),
        *[typed_tool("post_message", "Tell the rest of your fleet something.", _Post, post)] * in_fleet,
        typed_tool("fleet_run", "Run a fleet on your budget, and wait for it.", _RunFleet, run_fleet),
    ]


def spawn_tool(
    children: Sequence[Capsule],
    sandbox: Sandbox,
    folder: JobFolder,
    warn: Callable[[str], None],
    run_child: Callable[[Capsule, Sandbox, OutputLog, str], Awaitable[Settlement]],
) -> Tool:
    """A child shares this job's cgroup and budget, under both capsules' confinement."""
    by_name = {child.name: child for child in children}

    async def spawn(call: _Spawn) -> str:
        if not (child := by_name.get(call.capsule)):
            raise Refusal(
                f"{quoted(call.capsule)} is not in spawn.allow", f"choose from: {', '.join(by_name)}"
            )
        (records := folder.logs / f"{child.name}-{os.urandom(4).hex()}").mkdir()
        confined = sandbox.narrowed(with_its_programs(child), read=tuple(own_files(child, folder)))
        with OutputLog(records / "result.txt") as output:
            ending = await run_child(child, confined, output, call.task)
            report = "\n".join(
                filter(None, (ending.card, fenced(output.clipped(REPLY_BYTES)), ending.advice))
            )
        if ending.stop:
            warn(f"sub-capsule {child.name}: {ending.card}")
        if ending.state != "done":
            raise ToolFailure(report)
        return report

    helpers = "; ".join(f"{child.name} ({child.manifest.description or child.kind})" for child in children)
    return typed_tool("spawn_capsule", f"Have one of these do a task: {helpers}", _Spawn, spawn)


def artifact_tools(artifacts: Artifacts) -> list[Tool]:
    async def run(tool: Artifact, arguments: dict[str, Any]) -> str | Ran:
        result = await artifacts.invoke(tool, json.dumps(arguments, ensure_ascii=False))
        text = clipped(result.text, artifacts.folder.logs)
        text += f"\n{result.exit.limit_line}" if result.exit and result.exit.limit_line else ""
        text = text if result.passed else f"{tool.name} reported {result.fields.get('status')}: {text}"
        if result.exit:
            return Ran(text, result.exit.code, failed=not result.passed)
        if not result.passed:
            raise ToolFailure(text)
        return text

    def spec(tool: Artifact) -> ToolSpec:
        schema = {"type": "object", "properties": {}} | tool.manifest.input_schema
        return ToolSpec(name=tool.name, description=tool.manifest.description, input_schema=schema)

    return [Tool(spec(tool), partial(run, tool)) for tool in artifacts.capsule.artifacts_of("tool")]
