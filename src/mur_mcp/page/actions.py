"""What a person can do from the page."""

from typing import cast

from mur_mcp.errors import MurError
from mur_mcp.page.shapes import ActionResult, Words
from mur_mcp.records.text import inert
from mur_mcp.runs.planning.planner import require_yes
from mur_mcp.runs.request import check_text, checked_limits
from mur_mcp.runs.supervisor import Supervisor

_FILES_NAMED = 10


async def answer(
    supervisor: Supervisor, run: str, job: int, question: str, approved: bool, text: str | None = None
) -> ActionResult:
    """Approves, denies or answers the question that was on show."""
    askers = supervisor.questions(run, job)
    if not askers or askers[0].question_id != question:
        raise MurError("E-ARG-006", "that question is no longer open", "your answer was not used")
    is_approval, by_person = askers[0].question_kind == "approval", supervisor.via == "cli"
    if is_approval and not by_person:
        require_yes(supervisor.catalog())
    if text or not is_approval:
        check_text(text or "", "the answer")
    await supervisor.answer(
        run,
        askers[0],
        approved=approved or not is_approval,
        text=text,
        by="person" if by_person else "client",
    )
    verb = "Answered" if not is_approval else "Approved" if approved else "Denied"
    return _result(f"{verb}. Job {job} is going on.")


async def cancel(supervisor: Supervisor, run: str, job: int | None = None) -> ActionResult:
    record = supervisor.store.run(run)
    if (record if job is None else supervisor.store.job(record, job)).ended_at:
        raise MurError("E-ARG-006", f"{_subject(job).lower()} had ended already", "nothing was stopped")
    await supervisor.cancel(run, job)
    return _result(f"{_subject(job)} is cancelled. Its output so far is kept.")


async def resume(
    supervisor: Supervisor,
    run: str,
    job: int | None = None,
    failed: bool = False,
    message: str | None = None,
    deadline: Words | None = None,
    cost_usd: Words | None = None,
) -> ActionResult:
    # The limits' own checks turn what was typed into a number.
    limits = checked_limits(deadline, None, cast(float, cost_usd))
    handle = await supervisor.resume(run, job, message, limits, failed=failed)
    said = "The failed jobs are running again." if failed else f"{_subject(job)} is going on."
    return _result(said, *handle.get("warnings", ()))


async def apply(supervisor: Supervisor, run: str, job: int | None = None) -> ActionResult:
    applied = await supervisor.apply(run, job)
    named, count = applied["files"][:_FILES_NAMED], applied["files_count"]
    rest = f" and {count - len(named):,} more" * (count > len(named))
    said = f"Applied to {applied['cwd']}: {', '.join(named)}{rest}"
    return _result(
        said if count else f"{applied['cwd']} has these changes already.", *applied.get("warnings", ())
    )


def _subject(job: int | None) -> str:
    return "The run" if job is None else f"Job {job}"


def _result(said: str, *warnings: str) -> ActionResult:
    return {"said": inert(said), "warnings": [inert(warning) for warning in warnings]}
