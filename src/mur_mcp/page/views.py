"""Runs and jobs as the page shows them. No answer grows with the number of a run's jobs."""

import time

from mur_mcp.page import shapes
from mur_mcp.page.shapes import Count, Words
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import read_tail
from mur_mcp.records.text import inert, one_line
from mur_mcp.runs.store import UNFINISHED, AttemptRecord, JobRecord, RunRecord, job_folder
from mur_mcp.runs.supervisor import Supervisor

_RUNS_PER_PAGE = 30
JOBS_PER_PAGE = 100
_QUESTIONS_SHOWN = 5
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
    return {**circumstances(supervisor), "runs": runs, "older": listed[-1].key if found != listed else None}


async def show_run(
    supervisor: Supervisor, run: str, state: Words = "", find: Words = "", page: Count = 0
) -> shapes.RunAnswer:
    """A run, with a page of its jobs."""
    store = supervisor.store
    with store.snapshot():
        record = store.run(run)
        chosen = store.job_numbers(record, state, find)
        pages = max(1, -(-len(chosen) // JOBS_PER_PAGE))
        page = min(page, pages - 1)
        numbers = chosen[page * JOBS_PER_PAGE :][:JOBS_PER_PAGE]
        jobs = {job.job: job for job in store.jobs_numbered(record.key, numbers)}
        return {
            **circumstances(supervisor),
            "run": run_details(supervisor, record),
            "jobs": job_rows(supervisor, record, [jobs[number] for number in numbers]),
            "page": page,
            "pages": pages,
            "first": page * JOBS_PER_PAGE,
            "total": len(chosen),
        }


async def show_job(supervisor: Supervisor, run: str, job: int) -> shapes.JobAnswer:
    store = supervisor.store
    with store.snapshot():
        record = store.run(run)
        shown, folder = store.job(record, job), job_folder(record.folder, job)
        details: shapes.JobDetails = {
            **job_rows(supervisor, record, [shown])[0],
            "task": inert(shown.task),
            "cwd": _text(shown.cwd),
            "terminal": bool(shown.terminal),
            "turns": shown.iterations,
            "leaders": [job_name(store.job(record, name)) for name in shown.after[:50]],
            "question": _question(shown) if record.live and shown.question else None,
            "has_diff": not record.fleet and folder.diff.exists(),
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
        "may_approve": may_approve,
        "store_problem": str(problem) if problem else None,
    }


def _run_row(supervisor: Supervisor, run: RunRecord) -> shapes.RunRow:
    store, summary = supervisor.store, supervisor.summary(run)
    request, dead = store.request(run), summary["liveness"] == "dead"
    askers = store.job_numbers(run, "blocked")[:_QUESTIONS_SHOWN] if run.live else []
    return {
        **summary,
        "title": one_line(
            request.goal or run.fleet or _title(store.jobs(run.key, _TITLED_JOBS)), _LINE_CHARS
        ),
        "shown_as": "dead" if dead and summary["state"] != "abandoned" else summary["state"],
        "started_at": run.started_at,
        "ended_at": run.owner.beat_wall if dead else run.ended_at,
        "isolation": request.isolation,
        "pid": run.owner.pid,
        "questions": [_question(job) for job in store.jobs_numbered(run.key, askers)],
    }


def run_details(supervisor: Supervisor, run: RunRecord) -> shapes.RunDetails:
    ends = supervisor.store.deadlines(run.key).values() if run.live and run.fleet else ()
    return {
        **_run_row(supervisor, run),
        "activity": _text(run.activity) if run.live else None,
        "result": _text(run.result),
        "warnings": [inert(warning) for warning in run.warnings],
        "cost_cap": run.cost_cap,
        "ends_at": _wall(max(ends, default=None)),
        "branch": _text(run.branch),
        "diffstat": _text(run.diffstat),
        "has_diff": JobFolder(run.folder).diff.exists(),
    }


def job_rows(supervisor: Supervisor, run: RunRecord, jobs: list[JobRecord]) -> list[shapes.JobRow]:
    views, dead = supervisor.views(), run.liveness() == "dead"

    def attempt_row(job: JobRecord, attempt: AttemptRecord) -> shapes.AttemptRow:
        status, lost = views.job(run, job, attempt), dead and attempt.state in UNFINISHED
        state = "ready" if attempt.state == "running" and attempt.ready_at else attempt.state
        return {
            **status,
            "attempt": attempt.attempt,
            "shown_as": "dead" if lost else "skipped" if attempt.stop_reason == "skipped" else state,
            "started_at": attempt.started_at,
            "ready_at": attempt.ready_at,
            "ended_at": (attempt.started_at or 0) + status.get("seconds", 0) if lost else attempt.ended_at,
        }

    def row(job: JobRecord) -> shapes.JobRow:
        earlier = supervisor.store.earlier_attempts(run.key, job.job) if job.attempt > 1 else []
        return {
            **job_name(job),
            "summary": one_line(job.task, _LINE_CHARS),
            "after": list(job.after[:20]),
            "service": _text(job.ready),
            "remark": _remark(run, job),
            "attempts": [attempt_row(job, attempt) for attempt in (*earlier, job)],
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


def _question(job: JobRecord) -> shapes.OpenQuestion:
    text = inert(job.question or "")
    return {**job_name(job), "id": job.question_id or "", "kind": job.question_kind or "", "text": text}


def _text(text: str | None) -> str | None:
    return text and inert(text)


def _wall(monotonic: float | None) -> float | None:
    return None if monotonic is None else time.time() + monotonic - time.monotonic()
