"""One tool for each allowed program. A command that outlasts the grace period goes on in the background."""

import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from pydantic import BaseModel

from mur_mcp.config.capabilities import SHELLS
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError, nearest
from mur_mcp.job.agent.masking import MaskedLog
from mur_mcp.job.agent.recorder import AgentRecorder
from mur_mcp.job.agent.toolbox import REPLY_BYTES, STOP_TOOL, Tool, ToolFailure, typed_tool
from mur_mcp.job.commands import shell_argv, split_words
from mur_mcp.job.machine import Clock
from mur_mcp.job.seam import Acted
from mur_mcp.process.process import Exit
from mur_mcp.records.folder import elapsed_ms
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import fenced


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
    outcome: str | MurError = ""


@dataclass
class ShellTools:
    """An agent's commands, and those of them that still run."""

    capsule: Capsule
    advice_on: Callable[[Exit, OutputLog], str | None]
    run_command: Callable[..., Awaitable[Exit]]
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

    async def _call(self, binary: str, call: _CommandLine) -> str:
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
                ended = await self.run_command(argv, work.line, stdout, stderr)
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
        advice = self.advice_on(ended, stderr if stderr.total else stdout)
        advice = f"\n{advice}" if advice else ""
        if work.id not in self._background:
            errors = stderr.clipped(max(REPLY_BYTES // 2, REPLY_BYTES - stdout.total))
            shown = stdout.clipped(max(REPLY_BYTES // 2, REPLY_BYTES - stderr.total))
            streams = f"Stdout:\n{fenced(shown)}\nStderr:\n{fenced(errors)}"
            work.outcome = f"$ {work.line}\nExit code: {ended.code}\n{streams}{advice}"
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
