"""Steering runs and jobs. Each action names the attempt that was on show, and a stale one is refused."""

from typing import cast

from mur_mcp.config.limits import Limits
from mur_mcp.errors import MurError
from mur_mcp.page.shapes import ActionResult, Count, Words
from mur_mcp.page.views import result, version_of
from mur_mcp.runs.request import checked_limits
from mur_mcp.runs.supervisor import Supervisor


async def cancel(supervisor: Supervisor, run: str, attempt: Count, job: int | None = None) -> ActionResult:
    subject, has_ended = _as_shown(supervisor, run, job, attempt)
    if has_ended:
        raise MurError("E-ARG-006", f"{subject} had ended already", "nothing was stopped")
    await supervisor.cancel(run, job, attempt=None if job is None else attempt)
    return result(f"{subject[0].upper()}{subject[1:]} is cancelled. Its output so far is kept.")


async def resume(
    supervisor: Supervisor,
    run: str,
    attempt: Count,
    job: int | None = None,
    version: Words = "",
    failed: bool = False,
    message: str | None = None,
    deadline: Words | None = None,
    cost_usd: Words | None = None,
) -> ActionResult:
    """Without `job`, which jobs run again depends on all of them, so it takes the run's `version` too."""
    subject, _ = _as_shown(supervisor, run, job, attempt)
    if job is None and version != version_of(supervisor.store, supervisor.store.run(run)):
        raise _stale(subject)
    # The limits' own checks turn what was typed into a number.
    limits, shown = checked_limits(deadline, None, cast(float, cost_usd)), None if job is None else attempt
    handle = await supervisor.resume(
        run, job, message, limits, failed=failed, attempt=shown, own_environment=True
    )
    said = "The failed jobs are running again." if failed else f"Resumed {subject}."
    return result(said, *handle.get("warnings", ()))


async def restart(supervisor: Supervisor, run: str, job: int, attempt: Count) -> ActionResult:
    subject, _ = _as_shown(supervisor, run, job, attempt)
    handle = await supervisor.resume(
        run, job, None, Limits(), restart=True, attempt=attempt, own_environment=True
    )
    return result(f"Restarting {subject}.", *handle.get("warnings", ()))


async def type_line(supervisor: Supervisor, run: str, job: int, attempt: Count, text: str) -> ActionResult:
    subject, has_ended = _as_shown(supervisor, run, job, attempt)
    if has_ended:
        raise MurError("E-ARG-006", f"{subject} has ended", "nothing was typed")
    await supervisor.resume(run, job, text, Limits(), attempt=attempt)
    return result("")


def _as_shown(supervisor: Supervisor, run: str, job: int | None, attempt: int) -> tuple[str, bool]:
    """What to call the run or the job, and whether it has ended."""
    record = supervisor.store.run(run)
    named = None if job is None else supervisor.store.job(record, job)
    subject = named.label if named else "the run"
    if (named or record).attempt != attempt:
        raise _stale(subject)
    return subject, (named or record).ended_at is not None


def _stale(subject: str) -> MurError:
    return MurError(
        "E-ARG-006", f"{subject} has changed since it was shown", "nothing was done; look at it again"
    )
