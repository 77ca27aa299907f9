"""Command lines: a command capsule's task, and an agent's shell tools."""

import re
import shlex
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mur_mcp.config.capabilities import SHELLS
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.event_loop import watched_after
from mur_mcp.job.seam import Settlement
from mur_mcp.job.service import ServiceWatch
from mur_mcp.job.session import Session, Totals, refuse_if_denied
from mur_mcp.process.process import Exit
from mur_mcp.records.folder import Trace, elapsed_ms
from mur_mcp.records.logs import OutputLog
from mur_mcp.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from mur_mcp.job.terminal import Terminal

_TRACED_CHARS = 4096
_EVIDENCE_BYTES = 4096
_SANITIZER_FAILED = re.compile(r"ReserveShadowMemoryRange failed|Sanitizer failed to allocate 0x\w{9}")
_SANITIZER_HINT = (
    "hint: a sanitizer reserves terabytes of addresses, which an rlimit on memory refuses. Set "
    "`memory_bytes: 128TiB` in the capsule's capabilities.resources; only a cgroup then bounds its memory."
)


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


def _truthful(argv: Sequence[str]) -> Sequence[str]:
    """So that `pytest | tail` fails when pytest does."""
    if len(argv) != 3 or list(argv[:2]) != ["bash", "-c"] or "|" not in argv[2]:
        return argv
    from mur_mcp.job.pipelines import with_true_status  # loads a parser

    return [*argv[:2], with_true_status(argv[2])]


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
        *,
        terminal: "Terminal | None" = None,
        service: ServiceWatch | None = None,
    ) -> Exit:
        """Without `stderr`, both streams go to `stdout` in order."""
        started = time.monotonic()
        self.totals.shell_calls += 1
        # A service's input stays open, since watchers such as esbuild's exit when it closes.
        process = await self.sandbox.spawn(
            _truthful(argv), split_stderr=bool(stderr), interactive=bool(service), terminal=bool(terminal)
        )
        async with watched_after(0, partial(service.watch, process)) if service else nullcontext():
            if terminal:
                ended = await terminal.attend(process, stdout)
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


def advice_on(sandbox: Sandbox, ended: Exit, errors: OutputLog, line: str = "") -> str | None:
    """Our own lines about a limit or a denial that the process met."""
    output = errors.tail(_EVIDENCE_BYTES)
    denial = sandbox.denial_hint(output, command=line, failed=bool(ended.code))
    sanitizer = _SANITIZER_HINT if _SANITIZER_FAILED.search(output) else None
    return "\n".join(filter(None, (ended.limit_line, sanitizer, denial))) or None


async def run_command(session: Session, line: str, message: str | None = None) -> Settlement:
    """The runner of a command capsule."""
    spec, capsule, sandbox, output = session.spec, session.capsule, session.sandbox, session.output

    async def allowed(line: str) -> list[str]:
        argv = task_argv(capsule, line)
        await session.approvals.authorize(argv[0], {"command": line})
        return argv

    argv, terminal, service = await allowed(line), None, None
    if spec.terminal and not session.nested:
        from mur_mcp.job.terminal import Terminal  # loads an emulator

        terminal = Terminal(session.typed_line, session.host.emit)
    if spec.ready and not session.nested:
        check = _truthful(await allowed(spec.ready.command)) if spec.ready.command else ()
        service = ServiceWatch(spec.ready, check, dict(spec.published), sandbox, output, session.host.emit)
    commands = Commands(sandbox, session.trace, session.totals, session.fire)
    ended = await commands.run(argv, line, output, terminal=terminal, service=service)
    failure = f"✗ failed with exit code {ended.code}" if ended.code else None
    if service:
        failure = service.card_for_exit(ended.code)
    if ended.code and ended.resource_limit:
        failure = f"{failure} · raise capabilities.resources.{ended.resource_limit}"
    ending = Settlement("failed", failure) if failure else Settlement.done()
    advice = advice_on(sandbox, ended, output, line)
    return replace(ending, exit_code=ended.code, resource_limit=ended.resource_limit, advice=advice)
