"""Staying with a run that this command owns, until it ends."""

import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from mur_mcp.cli.common import attended, tell
from mur_mcp.errors import MurError
from mur_mcp.runs.replies.types import Handle, Show, Status
from mur_mcp.runs.store import JobRecord
from mur_mcp.runs.supervisor import Supervisor

_RECHECK_SECS = 1
_SERVING = "only services are left, and they are ready; Ctrl-C stops them"


async def follow(
    supervisor: Supervisor,
    start: Callable[[], Awaitable[Handle]],
    shown: Show = "all",
    told: set[str] | None = None,
) -> Status:
    """Returns the last status. Ctrl-C cancels the run; any other signal ends it as a server's exit.

    The warnings that it prints on the way are added to `told`.
    """
    told = set() if told is None else told
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        handle = await start()
        run_id = handle["run_id"]
        told.update(handle.get("warnings", ()))
        tell(
            f"run {run_id}: {handle['status']}",
            *filter(None, [handle.get("note")]),
            *handle.get("warnings", ()),
        )

        async def obey_signals() -> None:
            async for number in signals:
                if number == signal.SIGINT:
                    await supervisor.cancel(run_id)
                else:
                    await supervisor.engine.leave(0.15)
                    helpers.cancel_scope.cancel()

        async with anyio.create_task_group() as helpers:
            helpers.start_soon(obey_signals)
            await _until_ended(supervisor, run_id, told)
            helpers.cancel_scope.cancel()
    return await supervisor.status(run_id, show=shown)


async def _until_ended(supervisor: Supervisor, run_id: str, told: set[str]) -> None:
    while (status := await supervisor.status(run_id, _RECHECK_SECS))["liveness"] in ("alive", "stalled"):
        tell(*(warning for warning in status.get("warnings", ()) if warning not in told))
        told.update(status.get("warnings", ()))
        for asker in supervisor.questions(run_id):
            if asker.question_id not in told:
                told.add(asker.question_id or "")
                await _put_question(supervisor, run_id, asker)
        if "ready" in status and _SERVING not in told:
            told.add(_SERVING)
            tell(_SERVING, *(job["url"] for job in status["jobs"] if "url" in job))
        # A wait on such a run returns at once.
        if status["state"] == "blocked" or "ready" in status:
            await anyio.sleep(0.05 if status["state"] == "blocked" else 0.25)


async def _put_question(supervisor: Supervisor, run_id: str, asker: JobRecord) -> None:
    approval = asker.question_kind == "approval"
    tell(f"job {asker.job} asks: {asker.question}")
    if not attended():
        answer = (
            f"approve {run_id} --job {asker.job} (or deny)"
            if approval
            else f"resume {run_id} --job {asker.job} --message TEXT"
        )
        tell(f"answer it with: mur-mcp {answer}")
        return
    print("allow it? [y/N] " if approval else "answer: ", end="", file=sys.stderr, flush=True)
    # It may be answered elsewhere, or the run may end, while we wait.
    while asker.question_id in [other.question_id for other in supervisor.questions(run_id)]:
        with anyio.move_on_after(0.2), suppress(MurError):
            await anyio.wait_readable(sys.stdin)
            line = sys.stdin.readline().strip()
            approved = not approval or line.lower() in ("y", "yes")
            with anyio.CancelScope(shield=True):
                await supervisor.answer(run_id, asker, approved=approved, text=None if approval else line)
            return
