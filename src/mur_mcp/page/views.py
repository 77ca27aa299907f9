"""Runs and jobs as the page shows them. No answer grows with the number of a run's jobs."""

import time
from collections.abc import Sequence
from typing import TypeVar

from mur_mcp.errors import Refusal
from mur_mcp.page import shapes
from mur_mcp.page.shapes import Count, Words
from mur_mcp.records.logs import read_tail
from mur_mcp.records.text import inert, one_line, visible
from mur_mcp.runs.store import (
    UNFINISHED,
    AttemptRecord,
    JobRecord,
    RunRecord,
    Store,
    job_folder,
)
from mur_mcp.runs.store.records import ChangeRecord
from mur_mcp.runs.supervisor import Supervisor

T = TypeVar("T")

_RUNS_PER_PAGE = 30
JOBS_PER_PAGE = 100
_QUESTIONS_SHOWN = 5
_SERVICES_SHOWN = 20
_TITLED_JOBS = 6
_LINE_CHARS = 160


async def list_runs(
    supervisor: Supervisor, before: Count | None = None, find: Words = ""
) -> shapes.RunsAnswer:
    """The runs that have not ended, and a page of the others."""
    store = supervisor.store
    with store.snapshot():
        found = store.recent_runs(_RUNS_PER_PAGE + 1, before, find)
        listed, pinned = found[:_RUNS_PER_PAGE], [] if find or before else store.unended_runs()
        runs = [_run_row(supervisor, run) for run in {run.key: run for run in (*pinned, *listed)}.values()]
    return {
        **circumstances(supervisor),
        "runs": runs,
        "older": listed[-1].key if found != listed else None,
        "unapplied": sum(count for *_, count in store.projects()),
    }


async def show_run(
    supervisor: Supervisor, run: str, state: Words = "", find: Words = "", page: Count = 0
) -> shapes.RunAnswer:
    """A run, with a page of its jobs."""
    store = supervisor.store
    with store.snapshot():
        record = store.run(run)
        numbers, paging = paged(store.job_numbers(record, state, find), page, JOBS_PER_PAGE)
        services = [job for job in store.jobs_in(record.key, ["running"]) if job.ready and record.live]
        changes = store.change_set(record.key, None) if record.fleet else None
        jobs = {job.job: job for job in store.jobs_numbered(record.key, numbers)}
        return {
            **circumstances(supervisor),
            "run": run_details(supervisor, record),
            "jobs": job_rows(supervisor, record, [jobs[number] for number in numbers]),
            "paging": paging,
            "services": job_rows(supervisor, record, services[:_SERVICES_SHOWN]),
            "changes": change_row(supervisor, changes) if changes and _has_news(changes) else None,
        }


async def show_job(supervisor: Supervisor, run: str, job: int) -> shapes.JobAnswer:
    store = supervisor.store
    with store.snapshot():
        record = store.run(run)
        shown, folder = store.job(record, job), job_folder(record.folder, job)
        leaders = (store.followed(record, name) for name in shown.after[:50])
        details: shapes.JobDetails = {
            **job_rows(supervisor, record, [shown])[0],
            "task": inert(shown.task),
            "cwd": _text(shown.cwd),
            "terminal": bool(shown.terminal),
            "leaders": [{**job_name(leader), "run_id": its.id} for its, leader in filter(None, leaders)],
            "question": _question(record, shown) if record.live and shown.question else None,
            "changes": [
                change_row(supervisor, each) for each in store.change_sets(record.key, job) if _has_news(each)
            ],
            "can_resume": shown.state not in UNFINISHED and not supervisor.why_no_resume(record, shown),
            "is_agent": shown.iterations > 0 or folder.result.with_name("conversation.jsonl").exists(),
        }
        return {**circumstances(supervisor), "run": run_details(supervisor, record), "job": details}


async def show_channel(supervisor: Supervisor, run: str, last: Count) -> shapes.ChannelAnswer:
    events = supervisor.store.channel(supervisor.store.run(run).key, last + 1)
    more = len(events) > last
    lines: list[shapes.ChannelLine] = [
        {"at": event.at, "kind": event.kind, "sender": inert(event.sender), "text": inert(event.text)}
        for event in events[more:]
    ]
    return {"events": lines, "more": more}


def circumstances(supervisor: Supervisor) -> shapes.Circumstances:
    problem = supervisor.store.problem
    may_approve = supervisor.via == "cli" or supervisor.settings_or_defaults().parallel_jobs.allow_yes
    return {
        "now": time.time(),
        "by_person": supervisor.via == "cli",
        "may_approve": may_approve,
        "store_problem": str(problem) if problem else None,
    }


def require_person(supervisor: Supervisor, deed: str) -> None:
    if supervisor.via != "cli":
        raise Refusal(f"only a person may {deed}", "they can do it in `mur-mcp ui`")


def result(said: str, *warnings: str) -> shapes.ActionResult:
    return {"said": inert(said), "warnings": [inert(warning) for warning in warnings]}


def paged(items: Sequence[T], page: int, size: int) -> tuple[Sequence[T], shapes.Paging]:
    pages = max(1, -(-len(items) // size))
    page = min(page, pages - 1)
    start, end = page * size, min(len(items), (page + 1) * size)
    return items[start:end], {
        "page": page,
        "pages": pages,
        "first": start + 1,
        "last": end,
        "total": len(items),
    }


def shown_path(path: object) -> str:
    return visible(str(path)).replace("\n", "␊").replace("\t", "␉")


def version_of(store: Store, run: RunRecord) -> str:
    """Changes when a job runs again, fails or is stopped: when a resume would choose other jobs."""
    counts = store.counts(run.key)
    return f"{store.attempts_made(run.key)}.{counts.get('failed', 0)}.{counts.get('stopped', 0)}"


def change_row(supervisor: Supervisor, record: ChangeRecord) -> shapes.ChangeRow:
    store = supervisor.store
    run = store.run(record.run_id)
    job = None if record.job is None else store.job(run, record.job)
    notes = list(record.notes)
    if others := len(store.makers(record)[1:]):
        notes.append(f"These changes are shared with {others} other job{'s' * (others > 1)} of the run.")
    if record.runs_later:
        files = ", ".join(map(shown_path, record.runs_later))
        notes.append(f"Your own tools may later run these, unconfined: {files}")
    return {
        "id": record.id,
        "run_id": run.id,
        "job": record.job,
        "name": _text(job.name) if job else None,
        "attempt": record.attempt,
        "summary": one_line(job.task if job else store.request(run).goal or run.fleet or "", _LINE_CHARS),
        "project": shown_path(record.project),
        "in_place": record.in_place,
        "state": record.state or "",
        "at": record.closed_at or record.opened_at,
        "diffstat": inert(record.diffstat or ""),
        "paths": [shown_path(path) for path in record.paths],
        "count": record.count,
        "notes": [inert(note) for note in notes],
        "may_discard": supervisor.via == "cli",
    }


def _has_news(record: ChangeRecord) -> bool:
    return bool(record.state or record.notes)


def _run_row(supervisor: Supervisor, run: RunRecord) -> shapes.RunRow:
    store, summary = supervisor.store, supervisor.summary(run)
    request, dead = store.request(run), summary["liveness"] == "dead"
    askers = sorted(store.jobs_in(run.key, ["blocked"]), key=lambda job: job.changed) if run.live else []
    return {
        **summary,
        "title": one_line(
            request.goal or run.fleet or _title(store.jobs(run.key, _TITLED_JOBS)), _LINE_CHARS
        ),
        "shown_as": "dead" if dead and summary["state"] != "abandoned" else summary["state"],
        "started_at": run.started_at,
        "seconds": store.working_seconds(run),
        "isolation": request.isolation,
        "pid": run.owner.pid,
        "questions": [_question(run, job) for job in askers[:_QUESTIONS_SHOWN]],
    }


def run_details(supervisor: Supervisor, run: RunRecord) -> shapes.RunDetails:
    ends = supervisor.store.deadlines(run.key).values() if run.live and run.fleet else ()
    row = _run_row(supervisor, run)
    interrupted = not run.live and bool(run.fleet or run.state == "running" or row["counts"].get("stopped"))
    has_failures = not run.fleet and "failed" in row["counts"]
    return {
        **row,
        "activity": _text(run.activity) if run.live else None,
        "result": _text(run.result),
        "warnings": [inert(warning) for warning in run.warnings],
        "cost_cap": run.cost_cap,
        "ends_at": _wall(max(ends, default=None)),
        "branch": _text(run.branch),
        "attempt": run.attempt,
        "version": version_of(supervisor.store, run),
        "can_resume": interrupted and not supervisor.why_no_resume(run, None),
        "can_rerun_failed": has_failures and not supervisor.why_no_resume(run, None, failed=True),
    }


def job_rows(supervisor: Supervisor, run: RunRecord, jobs: list[JobRecord]) -> list[shapes.JobRow]:
    views, dead = supervisor.views(), run.liveness() == "dead"

    def attempt_row(job: JobRecord, attempt: AttemptRecord, turns_before: int) -> shapes.AttemptRow:
        status, lost = views.job(run, job, attempt), dead and attempt.state in UNFINISHED
        state = "ready" if attempt.state == "running" and attempt.ready_at else attempt.state
        if state == "ready" and job.ports and not lost:
            status.setdefault("url", f"http://localhost:{job.ports[0][1]}")
        return {
            **status,
            "attempt": attempt.attempt,
            "shown_as": "dead" if lost else "skipped" if attempt.stop_reason == "skipped" else state,
            "started_at": attempt.started_at,
            "ready_at": attempt.ready_at,
            "turns": max(0, attempt.iterations - turns_before),
            "ended_at": (attempt.started_at or 0) + status.get("seconds", 0) if lost else attempt.ended_at,
        }

    def row(job: JobRecord) -> shapes.JobRow:
        earlier = supervisor.store.earlier_attempts(run.key, job.job) if job.attempt > 1 else []
        turns_before = (0, *(attempt.iterations for attempt in earlier))
        return {
            **job_name(job),
            "summary": one_line(job.task, _LINE_CHARS),
            "after": list(job.after[:20]),
            "service": _text(job.ready),
            "remark": _remark(run, job),
            "attempts": [attempt_row(job, *pair) for pair in zip((*earlier, job), turns_before, strict=True)],
        }

    return [row(job) for job in jobs]


def job_name(job: JobRecord) -> shapes.JobName:
    return {"job": job.job, "name": _text(job.name)}


def _remark(run: RunRecord, job: JobRecord) -> str:
    """The one line that says most about a job in trouble or under way."""
    if job.state == "stopped" or job.resource_limit:
        return one_line((job.settlement or "").partition(" — ")[0].lstrip("⚠✗ "), _LINE_CHARS)
    if job.state not in ("failed", "running"):
        return ""
    errors = job.facts.get("first_errors")
    line = errors[0]["line"] if errors else job.error or job.facts.get("activity")
    line = line or read_tail(job_folder(run.folder, job.job).result, 400)[0].strip().rpartition("\n")[2]
    return one_line(line, _LINE_CHARS)


def _title(jobs: list[JobRecord]) -> str:
    if len(jobs) > 1 and all(job.name for job in jobs):
        return ", ".join([*(job.name or "" for job in jobs[: _TITLED_JOBS - 1]), "…"][: len(jobs)])
    return jobs[0].task if jobs else ""


def _question(run: RunRecord, job: JobRecord) -> shapes.QuestionRow:
    return {**job_name(job), "run_id": run.id, "id": job.question_id or "", "kind": job.question_kind or ""}


def _text(text: str | None) -> str | None:
    return text and inert(text)


def _wall(monotonic: float | None) -> float | None:
    return None if monotonic is None else time.time() + monotonic - time.monotonic()
