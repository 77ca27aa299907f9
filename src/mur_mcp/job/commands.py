"""Command lines: a command capsule's task, and an agent's shell tools."""

import shlex
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import anyio

from mur_mcp.config.capabilities import SHELLS
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.job.seam import EndState, Settlement
from mur_mcp.job.service import ServiceWatch
from mur_mcp.job.session import Session, refuse_if_denied
from mur_mcp.records.folder import elapsed_ms
from mur_mcp.records.logs import OutputLog
from mur_mcp.sandbox import Exit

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


async def run_traced(
    session: Session,
    argv: Sequence[str],
    line: str,
    stdout: OutputLog,
    stderr: OutputLog | None = None,
    *,
    terminal: bool = False,
) -> Exit:
    """Runs one process to its end. Without `stderr`, both streams go to `stdout` in order."""
    started = time.monotonic()
    session.totals.shell_calls += 1
    process = await session.sandbox.spawn(argv, split_stderr=stderr is not None, terminal=terminal)
    if terminal:
        async with anyio.create_task_group() as typing:
            typing.start_soon(_type_into, process.send, session.typed_line)
            ended = await process.pump(stdout.write)
            typing.cancel_scope.cancel()
    else:
        ended = await process.pump(stdout.write, stderr.write if stderr else None)
    facts = {
        "turn": max(session.totals.turns - 1, 0),
        "binary": argv[0],
        "command": line[:_TRACED_CHARS],
        "exit_code": ended.code,
        "stdout_bytes": stdout.total,
        "stderr_bytes": stderr.total if stderr else 0,
        "duration_ms": elapsed_ms(started),
    }
    session.trace.write("shell", **facts, resource_limit=ended.resource_limit)
    errors = stderr.tail(_EVIDENCE_BYTES) if stderr else ""
    await session.fire("shell", **facts, stdout=stdout.tail(_EVIDENCE_BYTES), stderr=errors)
    return ended


async def _type_into(
    send: Callable[[bytes], Awaitable[None]], typed_line: Callable[[], Awaitable[str]]
) -> None:
    # The process may end at any moment; its exit is then what counts.
    with suppress(OSError, MurError):
        while True:
            # A keyboard's Enter is a carriage return, which programs in raw mode wait for.
            await send(f"{(await typed_line()).removesuffix(chr(10))}\r".encode())


def advice_on(session: Session, ended: Exit, errors: OutputLog) -> str | None:
    """Our own lines about a limit or a denial that the process met."""
    denial = session.sandbox.denial_hint(errors.tail(_EVIDENCE_BYTES)) if ended.code else None
    return "\n".join(filter(None, (ended.limit_line, denial))) or None


async def run_command(session: Session, line: str, message: str | None = None) -> Settlement:
    argv = task_argv(session.capsule, line)
    await session.approvals.authorize(argv[0], {"command": line})
    state: EndState
    own = not session.nested
    run = partial(run_traced, session, argv, line, session.output, terminal=own and session.spec.terminal)
    if own and (readiness := session.spec.ready):
        service = ServiceWatch(readiness, session.sandbox, session.output, session.host)
        ended = await service.during(run)
        state, card = "failed", service.card_for_exit(ended.code)
    else:
        ended = await run()
        state, card = (
            ("failed", f"✗ failed with exit code {ended.code}") if ended.code else ("done", "✓ done")
        )
    if ended.code and ended.resource_limit:
        card += f" · raise capabilities.resources.{ended.resource_limit}"
    return Settlement(
        state,
        card,
        exit_code=ended.code,
        resource_limit=ended.resource_limit,
        advice=advice_on(session, ended, session.output),
    )
