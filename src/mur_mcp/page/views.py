"""Runs and jobs as the page shows them. No answer grows with the number of a run's jobs."""

import time
from collections import defaultdict
from pathlib import Path

from mur_mcp.page import requests
from mur_mcp.page.requests import Json
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import read_tail
from mur_mcp.records.text import inert, one_line
from mur_mcp.runs.store import UNFINISHED, AttemptRecord, JobRecord, RunRecord, browsing, job_folder
from mur_mcp.runs.supervisor import Supervisor

_RUNS_PER_PAGE = 30
_JOBS_PER_PAGE = 100
_QUESTIONS_SHOWN = 5
_COMPARED_AT_FIRST = 4
_TITLED_JOBS = 6
_LINE_CHARS = 160


class Views:
    """The answers that come from the store."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._store = supervisor, supervisor.store

    def runs(self, request: requests.ListRuns) -> Json:
        store = self._store
        with store.db.snapshot():
            ids = browsing.run_ids(store.db, request.find, request.before, _RUNS_PER_PAGE + 1)
            listed = [store.run(run_id) for run_id in ids[:_RUNS_PER_PAGE]]
            pinned = [] if request.find or request.before else store.unended_runs()
            runs = [self._run(run) for run in {run.key: run for run in (*pinned, *listed)}.values()]
        return self._context() | {"runs": runs, "older": listed[-1].key if len(ids) > len(listed) else None}

    def run(self, request: requests.ShowRun) -> Json:
        store = self._store
        with store.db.snapshot():
            run = store.run(request.run)
            chosen = browsing.JobFilter(store.db, run.key, request.state, request.find)
            total = chosen.count()
            pages = max(1, -(-total // _JOBS_PER_PAGE))
            page = min(request.page, pages - 1)
            numbers = chosen.numbers(page * _JOBS_PER_PAGE, _JOBS_PER_PAGE, by_round=bool(run.fleet))
            jobs = {job.job: job for job in store.jobs_numbered(run.key, numbers)}
            return self._context() | {
                "run": self._whole_run(run),
                "jobs": self._rows(run, [jobs[number] for number in numbers]),
                "paging": {"page": page, "pages": pages, "size": _JOBS_PER_PAGE, "total": total},
            }

    def job(self, request: requests.ShowJob) -> Json:
        store = self._store
        with store.db.snapshot():
            run = store.run(request.run)
            job = store.job(run, request.job)
            folder = job_folder(run.folder, job.job)
            details = {
                "task": inert(job.task),
                "cwd": _text(job.cwd),
                "error": _text(job.error),
                "advice": _text(job.advice),
                "branch": _text(job.branch),
                "terminal": bool(job.terminal),
                "turns": job.iterations,
                "leaders": [{"name": name, "job": store.job(run, name).job} for name in job.after[:50]],
                "question": _question(job) if run.live and job.question else None,
                "hasDiff": not run.fleet and folder.diff.exists(),
                "isAgent": job.iterations > 0 or folder.result.with_name("conversation.jsonl").exists(),
                "endsAt": _wall(store.deadlines(run.key).get(job.job)) if run.live else None,
            }
            row = self._rows(run, [job])[0]
            return self._context() | {"run": self._whole_run(run), "job": row | details}

    def channel(self, request: requests.ShowChannel) -> Json:
        events = self._store.channel(self._store.run(request.run).key, request.last + 1)
        shown = [
            {"at": event.at, "kind": event.kind, "sender": inert(event.sender), "text": inert(event.text)}
            for event in events[len(events) > request.last :]
        ]
        return {"events": shown, "more": len(events) > request.last}

    def candidates(self, request: requests.Compare) -> tuple[Json, list[Path]]:
        """The isolated jobs to compare, and their diffs."""
        store = self._store
        run = store.run(request.run)
        isolated = store.jobs_numbered(run.key, browsing.jobs_with_changes(store.db, run.key, _JOBS_PER_PAGE))
        jobs = [store.job(run, number) for number in request.jobs] or isolated[:_COMPARED_AT_FIRST]
        view = {
            "run": self._whole_run(run),
            "jobs": self._rows(run, jobs),
            "choices": [{"job": job.job, "name": _text(job.name)} for job in isolated],
            "most": requests.MOST_COMPARED,
        }
        return self._context() | view, [job_folder(run.folder, job.job).diff for job in jobs]

    def _context(self) -> Json:
        supervisor, problem = self._supervisor, self._store.db.problem
        may_approve = supervisor.via == "cli" or supervisor.settings_or_defaults().parallel_jobs.allow_yes
        return {"now": time.time(), "mayApprove": may_approve, "storeProblem": problem and str(problem)}

    def _run(self, run: RunRecord) -> Json:
        store, summary = self._store, self._supervisor.summary(run)
        request, first = store.request(run), store.jobs(run.key, _TITLED_JOBS)
        askers = browsing.JobFilter(store.db, run.key, "blocked").numbers(0, _QUESTIONS_SHOWN * run.live)
        dead = summary["liveness"] == "dead"
        return {
            "id": run.id,
            "title": one_line(request.goal or run.fleet or _title(first), _LINE_CHARS),
            "state": "dead" if dead and summary["state"] != "abandoned" else summary["state"],
            "liveness": summary["liveness"],
            "counts": summary["counts"],
            "startedAt": run.started_at,
            "endedAt": run.owner.beat_wall if dead else run.ended_at,
            "cwd": _text(request.cwd or next((job.cwd for job in first), None)),
            "fleet": run.fleet,
            "round": run.round,
            "cost": run.cost_usd,
            "isolation": request.isolation,
            "pid": run.owner.pid,
            "questions": [_question(job) for job in store.jobs_numbered(run.key, askers)],
        }

    def _whole_run(self, run: RunRecord) -> Json:
        ends = self._store.deadlines(run.key).values() if run.live and run.fleet else ()
        return self._run(run) | {
            "settlement": _text(run.settlement),
            "activity": _text(run.activity) if run.live else None,
            "result": _text(run.result),
            "warnings": [inert(warning) for warning in run.warnings],
            "costCap": run.cost_cap,
            "endsAt": _wall(max(ends, default=None)),
            "branch": _text(run.branch),
            "diffstat": _text(run.diffstat),
            "hasDiff": JobFolder(run.folder).diff.exists(),
        }

    def _rows(self, run: RunRecord, jobs: list[JobRecord]) -> list[Json]:
        earlier: dict[int, list[AttemptRecord]] = defaultdict(list)
        for job in jobs:
            if job.attempt > 1:
                earlier[job.job] = self._store.earlier_attempts(run.key, job.job)
        gone_since = run.owner.beat_wall if run.liveness() == "dead" else None
        return [
            {
                "job": job.job,
                "name": _text(job.name),
                "agent": job.agent,
                "summary": one_line(job.task, _LINE_CHARS),
                "after": job.after[:20],
                "service": _text(job.ready),
                "cost": job.cost_usd,
                "diffstat": _text(job.diffstat),
                "remark": _remark(run, job),
                "attempts": [_attempt(each, gone_since) for each in (*earlier[job.job], job)],
            }
            for job in jobs
        ]


def _attempt(attempt: AttemptRecord, gone_since: float | None) -> Json:
    state, ended_at = attempt.state, attempt.ended_at
    if state in UNFINISHED and gone_since:
        state, ended_at = "dead", max(gone_since, attempt.started_at or 0)
    elif state == "running" and attempt.ready_at:
        state = "ready"
    elif attempt.stop_reason == "skipped":
        state = "skipped"
    return {
        "attempt": attempt.attempt,
        "state": state,
        "startedAt": attempt.started_at,
        "readyAt": attempt.ready_at,
        "endedAt": ended_at,
        "exitCode": attempt.exit_code,
        "settlement": _text(attempt.settlement),
        "facts": _inert_throughout(attempt.facts),
    }


def _inert_throughout(value: object) -> object:
    if isinstance(value, dict):
        return {key: _inert_throughout(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_inert_throughout(each) for each in value]
    return inert(value) if isinstance(value, str) else value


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


def _question(job: JobRecord) -> Json:
    return {
        "id": job.question_id,
        "job": job.job,
        "name": _text(job.name),
        "kind": job.question_kind,
        "text": _text(job.question),
    }


def _text(text: str | None) -> str | None:
    return text and inert(text)


def _wall(monotonic: float | None) -> float | None:
    return None if monotonic is None else time.time() + monotonic - time.monotonic()
