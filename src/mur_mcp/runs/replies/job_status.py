"""One job, as a status shows it."""

import time
from collections.abc import Sequence
from typing import Any, cast

from mur_mcp.records.fence import inert
from mur_mcp.records.output_log import bytes_written
from mur_mcp.records.reading import read_tail
from mur_mcp.runs.planning.scopes import resume_call
from mur_mcp.runs.replies.sizing import fitting_items, head_within, short_line, without_blanks
from mur_mcp.runs.replies.types import JobStatus, RunSummary
from mur_mcp.runs.request import Via
from mur_mcp.runs.store import UNFINISHED, JobRecord, RunRecord, job_folder

TROUBLE = ("blocked", "failed", "stopped")
_FACT_BYTES = 400
_MOST_ALIKE = 30


def brief_task(task: str) -> str | None:
    return short_line(task.strip().partition("\n\n")[0], 80, 160)


def describe_job(
    run: RunRecord, job: JobRecord, summary: RunSummary, via: Via, *, output_size: int, detailed: bool
) -> JobStatus:
    folder = job_folder(run.folder, job.job)
    detailed = detailed or job.state in TROUBLE
    abandoned = summary["state"] == "abandoned" and job.state in UNFINISHED
    written = job.output_bytes
    if written is None:
        written = bytes_written(folder.result) if job.started else 0
    output, used = read_tail(folder.result, output_size) if written else ("", 0)
    card = summary["settlement"] if abandoned else short_line(job.settlement if detailed else None, 700)
    shown = {
        "job": job.job,
        "name": short_line(job.name, 100, 300),
        "agent": job.agent,
        "state": "abandoned" if abandoned else job.state,
        "description": brief_task(job.task) if detailed or job.state == "running" else None,
        "attempts": _attempts(job),
        "seconds": _seconds(run, job, summary),
        "output": output,
        "output_bytes": written,
        "output_omitted_bytes": written - used if written > used else None,
        "exit_code": job.exit_code,
        "stop_reason": job.stop_reason,
        "settlement": card,
        "resource_limit": job.resource_limit,
        "advice": job.advice and head_within(inert(job.advice), 700),
        "error": short_line(job.error, 700),
        "folder": str(folder.root) if detailed and job.started else None,
        "branch": job.branch,
        "diffstat": job.diffstat,
        "cost_usd": round(job.cost_usd, 8) or None,
        **{name: _fact(name, value) for name, value in job.facts.items()},
    }
    if summary["liveness"] == "dead" or job.state not in UNFINISHED:
        shown |= {"url": None, "activity": None}
    elif job.question:
        shown |= {
            "question": head_within(inert(job.question), 1200),
            "answer_with": _answer_with(run, job, via),
        }
    elif job.ready:
        shown["ready"] = job.ready_at is not None
    return cast(JobStatus, without_blanks(shown))


def with_alike(job: JobStatus, others: Sequence[int]) -> JobStatus:
    if others:
        job["alike"] = list(others[:_MOST_ALIKE])
    if len(others) > _MOST_ALIKE:
        job["alike_count"] = len(others)
    return job


def _attempts(job: JobRecord) -> int | None:
    return job.attempt - (not job.started) if job.attempt > 1 else None


def _seconds(run: RunRecord, job: JobRecord, summary: RunSummary) -> float | None:
    if job.started_at is None:
        return None
    end = job.ended_at or (run.owner.beat_wall if summary["liveness"] == "dead" else time.time())
    return round(max(0, end - job.started_at), 3)


def _fact(name: str, value: Any) -> object:
    if name == "first_errors":
        return [{**error, "line": head_within(error["line"], 250)} for error in value]
    if isinstance(value, list):
        return fitting_items(value, _FACT_BYTES) or None
    if isinstance(value, str):
        return short_line(value, _FACT_BYTES) or None
    if isinstance(value, float):
        return round(value, 3)
    return None if name == "killed_leftovers" and not value else value


def _answer_with(run: RunRecord, job: JobRecord, via: Via) -> str:
    if job.question_kind == "approval":
        return f"a person runs: mur-mcp approve {run.id} --job {job.job} (or deny)"
    return f"{resume_call(via, run.id, job.job)} {'message=' if via == 'mcp' else '--message '}<answer>"
