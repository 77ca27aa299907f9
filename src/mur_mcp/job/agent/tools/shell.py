"""One tool for each allowed program. A command that outlasts the grace period goes on in the background."""

import os
import time
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.capabilities import SHELLS
from mur_mcp.errors import MurError, nearest
from mur_mcp.job.agent.masking import Mask, MaskedLog
from mur_mcp.job.commands import advice_on, run_traced, shell_argv, split_words
from mur_mcp.job.seam import Acted
from mur_mcp.job.session import Session
from mur_mcp.job.tool import REPLY_BYTES, Arguments, Tool, ToolFailure, typed_tool
from mur_mcp.records.folder import elapsed_ms
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import fenced
from mur_mcp.sandbox import Exit


class _Command(Arguments):
    command: str


class _WorkId(Arguments):
    work_id: str


@dataclass
class _Work:
    binary: str
    line: str
    id: str = field(default_factory=lambda: f"wrk_{os.urandom(6).hex()}")
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)
    outcome: str | MurError = ""


class ShellTools:
    """An agent's commands, and those of them that still run."""

    def __init__(self, session: Session, tasks: TaskGroup, mask: Mask) -> None:
        self._session, self._tasks, self._mask = session, tasks, mask
        self.background: dict[str, _Work] = {}
        self._notes: list[str] = []
        self._noted = anyio.Event()

    def tools(self) -> list[Tool]:
        tools = []
        for binary in self._session.capsule.manifest.capabilities.shell.allow:
            description = (
                f"Run a {binary} command line." if binary in SHELLS else f"Run {binary}; give its arguments."
            )
            tools.append(typed_tool(binary, description, _Command, partial(self._call, binary)))
        return tools

    def stop_tool(self) -> Tool:
        return typed_tool("stop_background", "End a background command.", _WorkId, self._stop)

    def take_notes(self) -> list[str]:
        """Completion messages that the model has not seen."""
        notes, self._notes, self._noted = self._notes, [], anyio.Event()
        return notes

    async def wait_for_note(self) -> bool:
        """False if nothing more will come."""
        if self.background:
            await self._noted.wait()
        return bool(self._notes)

    async def _call(self, binary: str, call: _Command) -> str:
        session, work = self._session, _Work(binary, call.command)
        if binary in SHELLS:
            argv = shell_argv(binary, call.command)
        else:
            words = split_words(call.command)
            argv = words if words[:1] == [binary] else [binary, *words]
        self._tasks.start_soon(self._run, work, argv)
        grace, clock = session.capsule.manifest.lifecycle.shell_grace_secs, session.machine.clock
        with clock.until(clock.now() + grace):
            await work.ended.wait()
        if isinstance(work.outcome, MurError):
            raise work.outcome
        if work.ended.is_set():
            return work.outcome
        self.background[work.id] = work
        self._trace("shell_detached", work, grace_ms=round(grace * 1000))
        return (
            f"$ {work.line}\nStill running after {grace:g}s, "
            f"so it goes on in the background.\nwork_id: {work.id}\n"
            f"output: {session.folder.logs / work.id}.log\nYou will "
            "be told when it ends. End your turn to wait "
            "for it, or call stop_background if you no longer need it."
        )

    async def _run(self, work: _Work, argv: list[str]) -> None:
        started, logs = time.monotonic(), self._session.folder.logs
        with (
            MaskedLog(logs / f"{work.id}.log", self._mask) as stdout,
            MaskedLog(logs / f"{work.id}.err.log", self._mask) as stderr,
            work.scope,
        ):
            try:
                ended = await run_traced(self._session, argv, work.line, stdout, stderr)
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

    def _finish(
        self, work: _Work, ended: Exit, stdout: OutputLog, stderr: OutputLog, duration_ms: int
    ) -> None:
        advice = advice_on(self._session, ended, stderr if stderr.total else stdout)
        advice = f"\n{advice}" if advice else ""
        if work.id not in self.background:
            errors = stderr.clipped(max(REPLY_BYTES // 2, REPLY_BYTES - stdout.total))
            shown = stdout.clipped(max(REPLY_BYTES // 2, REPLY_BYTES - stderr.total))
            streams = f"Stdout:\n{fenced(shown)}\nStderr:\n{fenced(errors)}"
            work.outcome = f"$ {work.line}\nExit code: {ended.code}\n{streams}{advice}"
            return
        facts = {
            "status": "error" if ended.code else "ok",
            "exit_code": ended.code,
            "duration_ms": duration_ms,
        }
        self._trace("shell_completed", work, **facts, output_path=stdout.path, output_bytes=stdout.total)
        lines = [f"{key}: {value}" for key, value in {"work_id": work.id, **facts}.items()]
        lines += [
            f"output: {stdout.path} ({stdout.total} bytes)",
            f"stderr: {stderr.path} ({stderr.total} bytes)",
        ]
        self._note(work, "\n".join(lines) + advice)

    def _note(self, work: _Work, text: str) -> None:
        if self.background.pop(work.id, None):
            self._notes.append(f"A background command has ended.\n{text}")
            self._noted.set()
            self._session.host.emit(Acted(frozenset(), advanced=True))

    async def _stop(self, call: _WorkId) -> str:
        work = self.background.pop(call.work_id, None)
        if work is None:
            raise ToolFailure(f"no such command is running; {nearest(call.work_id, self.background)}")
        work.scope.cancel()
        await work.ended.wait()
        return f"Ended {work.id}."

    def _trace(self, event: str, work: _Work, **fields: object) -> None:
        self._session.trace.write(
            event, work_id=work.id, binary=work.binary, command=work.line[:4096], **fields
        )
