"""Command lines: a command capsule's task, and an agent's shell tools."""

import shlex
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mur_mcp.config.capabilities import SHELLS
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.event_loop import watched_after
from mur_mcp.job.seam import Settlement
from mur_mcp.job.service import ServiceWatch
from mur_mcp.job.session import Session, Totals, refuse_if_denied
from mur_mcp.process.process import Exit, Process
from mur_mcp.records.folder import Trace, elapsed_ms
from mur_mcp.records.logs import OutputLog
from mur_mcp.sandbox.sandbox import Sandbox

_TRACED_CHARS = 4096
_EVIDENCE_BYTES = 4096


def split_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise MurError(
            "E-ARG-001", f"the command {quoted(line)} cannot be split into words: {error}"
        ) from None


def shell_argv(shell: str, line: str) -> list[str]:
    # The space keeps a line that starts with a dash from reading as the shell's own option.
    return [shell, "-c", f" {line}" if line.startswith(("-", "+")) else line]


def shell_of(capsule: Capsule) -> str | None:
    return next((program for program in capsule.manifest.capabilities.shell.allow if program in SHELLS), None)


def task_argv(capsule: Capsule, line: str) -> list[str]:
    """The capsule's shell runs the line; without one, the line's first word must be an allowed program."""
    allowed = capsule.manifest.capabilities.shell.allow
    shell = shell_of(capsule)
    argv = shell_argv(shell, line) if shell else split_words(line)
    if not argv or argv[0] not in allowed:
        remedy = f"it may run {', '.join(allowed)}; add others to capabilities.shell.allow in {capsule.file}"
        raise Refusal(f"{capsule.name} may not run {quoted(argv[0] if argv else line)}", remedy)
    refuse_if_denied(capsule, argv[0])
    return argv


class Commands(NamedTuple):
    """Runs command lines in a sandbox, and tells the trace and the capsule's hooks of each."""

    sandbox: Sandbox
    trace: Trace
    totals: Totals
    fire: Callable[..., Awaitable[object]]

    async def run(
        self,
        argv: Sequence[str],
        line: str,
        stdout: OutputLog,
        stderr: OutputLog | None = None,
        typed_line: Callable[[], Awaitable[str]] | None = None,
    ) -> Exit:
        """Without `stderr`, both streams go to `stdout` in order. With `typed_line`, it has a terminal."""
        started = time.monotonic()
        self.totals.shell_calls += 1
        if list(argv[:2]) == ["bash", "-c"] and "|" in line:
            from mur_mcp.job.pipelines import with_true_status  # loads a parser

            argv = [*argv[:2], with_true_status(argv[2])]
        process = await self.sandbox.spawn(argv, split_stderr=bool(stderr), terminal=bool(typed_line))
        if typed_line:
            async with watched_after(0, partial(_type_into, process, typed_line)):
                ended = await process.pump(stdout.write)
        else:
            ended = await process.pump(stdout.write, stderr.write if stderr else None)
        facts = {
            "turn": max(self.totals.turns - 1, 0),
            "binary": argv[0],
            "command": line[:_TRACED_CHARS],
            "exit_code": ended.code,
            "stdout_bytes": stdout.total,
            "stderr_bytes": stderr.total if stderr else 0,
            "duration_ms": elapsed_ms(started),
        }
        self.trace.write("shell", **facts, resource_limit=ended.resource_limit)
        errors = stderr.tail(_EVIDENCE_BYTES) if stderr else ""
        await self.fire("shell", **facts, stdout=stdout.tail(_EVIDENCE_BYTES), stderr=errors)
        return ended


async def _type_into(process: Process, typed_line: Callable[[], Awaitable[str]]) -> None:
    # The process may end at any moment; its exit is then what counts.
    with suppress(OSError):
        while True:
            # A keyboard's Enter is a carriage return, which programs in raw mode wait for.
            await process.send(f"{(await typed_line()).removesuffix(chr(10))}\r".encode())


def advice_on(sandbox: Sandbox | Session, ended: Exit, errors: OutputLog) -> str | None:
    """Our own lines about a limit or a denial that the process met."""
    sandbox = sandbox.sandbox if isinstance(sandbox, Session) else sandbox
    denial = sandbox.denial_hint(errors.tail(_EVIDENCE_BYTES)) if ended.code else None
    return "\n".join(filter(None, (ended.limit_line, denial))) or None


async def run_command(session: Session, line: str, message: str | None = None) -> Settlement:
    """The runner of a command capsule."""
    argv, sandbox, output = task_argv(session.capsule, line), session.sandbox, session.output
    await session.approvals.authorize(argv[0], {"command": line})
    typed_line = session.typed_line if session.spec.terminal and not session.nested else None
    commands = Commands(sandbox, session.trace, session.totals, session.fire)
    run = partial(commands.run, argv, line, output, None, typed_line)
    if not session.nested and (readiness := session.spec.ready):
        service = ServiceWatch(readiness, sandbox, output, session.host)
        ended = await service.during(run)
        failure: str | None = service.card_for_exit(ended.code)
    else:
        ended = await run()
        failure = f"✗ failed with exit code {ended.code}" if ended.code else None
    if ended.code and ended.resource_limit:
        failure = f"{failure} · raise capabilities.resources.{ended.resource_limit}"
    ending = Settlement("failed", failure) if failure else Settlement.done()
    advice = advice_on(sandbox, ended, output)
    return replace(ending, exit_code=ended.code, resource_limit=ended.resource_limit, advice=advice)
