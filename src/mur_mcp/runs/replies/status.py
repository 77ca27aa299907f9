"""A run's status: its counts, then as many jobs as fit, those that need attention first."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from mur_mcp.config.units import format_duration
from mur_mcp.errors import MurError, quoted
from mur_mcp.runs.logs import read_tail
from mur_mcp.runs.planning.scopes import resume_call
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.sizing import (
    REPLY_BYTES,
    fitting_warnings,
    head_within,
    json_size,
    tail_within,
    timestamp,
)
from mur_mcp.runs.request import Via
from mur_mcp.runs.store.reader import UNFINISHED, JobRecord, RunRecord, Store, job_folder
from mur_mcp.session.fence import inert, one_line
from mur_mcp.session.records.output_log import bytes_written

_FIRST = ("blocked", "failed", "stopped", "running")
_TROUBLE = _FIRST[:3]
_MOST_JOBS = 80
_FEW_JOBS = 20
_LEAST_OUTPUT = 100
_PAGING_BYTES = 250
_TROUBLES_PER_PAGE = 8
# About what a job takes besides its output.
_FIELD_BYTES = 480


def is_blocked(run: RunRecord, counts: dict[str, int]) -> bool:
    """Whether nothing in the run can move until somebody answers."""
    blocked = counts.get("blocked", 0)
    return (
        bool(blocked)
        and "running" not in counts
        and ("queued" not in counts or blocked >= run.max_concurrency)
    )


@dataclass(frozen=True)
class _Cursor:
    """Jobs are grouped by their state at `as_of`, so one that changes between pages is still listed."""

    as_of: int
    group: int = 0
    after: int = -1
    listed: int = 0

    def __str__(self) -> str:
        return f"{self.as_of}.{self.group}.{self.after}.{self.listed}"

    @classmethod
    def parse(cls, text: str) -> "_Cursor":
        if not (match := re.fullmatch(r"([0-8]?[0-9]{1,18})\.([0-4])\.([0-9]{1,9})\.([0-9]{1,9})", text)):
            raise _bad_cursor(text)
        return cls(*map(int, match.groups()))


def _bad_cursor(text: str) -> MurError:
    return MurError(
        "E-ARG-001", f"cursor {quoted(text)} is not one of ours", "pass next_cursor as given, or none"
    )


def _without_blanks(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class StatusReader:
    def __init__(self, store: Store, abandon_after: float, via: Via) -> None:
        self._store, self._abandon_after, self._via = store, abandon_after, via

    def status(self, run: RunRecord, cursor: str | None) -> dict[str, Any]:
        status = self._summary(run) | self._details(run)
        total = sum(status["counts"].values())
        position = _Cursor.parse(cursor) if cursor else _Cursor(self._last_change(run))
        rows = list(islice(self._listing(run, position), _MOST_JOBS + 1))
        # Both forms are charged for whichever is larger.
        room = REPLY_BYTES - _PAGING_BYTES - max(json_size(status), len(wording.run_lines(status).encode()))
        jobs: list[dict[str, Any]] = []
        for group, job in rows[:_MOST_JOBS]:
            size = _output_share([job for _, job in rows[len(jobs) :]], room, len(jobs))
            shown = self._job(run, job, status, size, total)
            while not jobs and size > _LEAST_OUTPUT and _cost(shown) > room:
                shown = self._job(run, job, status, size := max(_LEAST_OUTPUT, size // 2), total)
            if (cost := _cost(shown)) > room and jobs:
                break
            jobs.append(shown)
            room -= cost
            position = replace(position, group=group, after=job.job, listed=position.listed + 1)
        status["jobs"] = jobs
        if len(jobs) < len(rows):
            status |= {"jobs_left": max(1, total - position.listed), "next_cursor": str(position)}
        return status

    def recent(self, cursor: str | None) -> dict[str, Any]:
        if cursor and not re.fullmatch("[0-9]{1,18}", cursor):
            raise _bad_cursor(cursor)
        clause = "WHERE key < ? ORDER BY key DESC LIMIT 21"
        records = self._store.runs(clause, int(cursor or 2**62))
        runs: list[dict[str, Any]] = []
        for record in records[:20]:
            summary = self._summary(record)
            if runs and json_size([*runs, summary]) > REPLY_BYTES - 1000:
                break
            runs.append(summary)
        more = {"next_cursor": str(records[len(runs) - 1].key)} if len(runs) < len(records) else {}
        return {"runs": runs, **more}

    def _summary(self, run: RunRecord) -> dict[str, Any]:
        counts, liveness, state, card = self._store.counts(run.key), run.liveness(), run.state, run.settlement
        if liveness == "dead":
            resume = f"resume it: {resume_call(self._via, run.id)}"
            card = f"⚠ its server is gone — output may be incomplete · {resume}"
            if run.owner.silent_for > self._abandon_after:
                state, silence = "abandoned", format_duration(round(run.owner.silent_for))
                card = (
                    f"⚠ abandoned: its server has been gone for {silence} — "
                    f"output may be incomplete · {resume}"
                )
                if lost := sum(counts.pop(name, 0) for name in UNFINISHED):
                    counts["abandoned"] = lost
        elif state == "running" and is_blocked(run, counts):
            state = "blocked"
        summary = {
            "run_id": run.id,
            "state": state,
            "liveness": liveness,
            "counts": counts,
            "started": timestamp(run.started_at),
            "cost_usd": None if run.cost_usd is None else round(run.cost_usd, 8),
            "stop_reason": run.stop_reason,
            "settlement": card and head_within(one_line(card, 700), 1000),
            "fleet": run.fleet,
            "round": run.round,
        }
        return _without_blanks(summary)

    def _details(self, run: RunRecord) -> dict[str, Any]:
        warnings = run.warnings
        if problem := self._store.db.problem:
            warnings = [f"this status may be out of date: {problem}", *warnings]
        details = {
            "activity": run.activity,
            "result": run.result and tail_within(inert(run.result), 1800),
            "branch": run.branch,
            "diffstat": run.diffstat,
            "warnings": fitting_warnings(warnings, 1500) or None,
        }
        return _without_blanks(details)

    def _last_change(self, run: RunRecord) -> int:
        rows = self._store.db.rows(
            "SELECT max(changed) FROM jobs WHERE run = ? AND state IN (?, ?, ?, ?)", run.key, *_FIRST
        )
        return int(rows[0][0] or 0)

    def _listing(self, run: RunRecord, start: _Cursor) -> Iterator[tuple[int, JobRecord]]:
        page = f"AND job > ? ORDER BY job LIMIT {_MOST_JOBS + 1}"
        for group in range(start.group, len(_FIRST) + 1):
            after = start.after if group == start.group else -1
            if group < len(_FIRST):
                jobs = self._store.jobs(
                    run.key, f"AND state = ? AND changed <= ? {page}", _FIRST[group], start.as_of, after
                )
            else:
                rest = f"AND NOT (+state IN (?, ?, ?, ?) AND changed <= ?) {page}"
                jobs = self._store.jobs(run.key, rest, *_FIRST, start.as_of, after)
            yield from ((group, job) for job in jobs)

    def _job(
        self, run: RunRecord, job: JobRecord, status: dict[str, Any], size: int, total: int
    ) -> dict[str, Any]:
        folder, started = job_folder(run.folder, job.job), job.state != "queued"
        abandoned = status["state"] == "abandoned" and job.state in UNFINISHED
        written = (
            job.output_bytes
            if job.output_bytes is not None
            else bytes_written(folder.result)
            if started
            else 0
        )
        output, used = read_tail(folder.result, size) if written else ("", 0)
        detailed = job.state in _TROUBLE or total <= _FEW_JOBS
        shown = {
            "job": job.job,
            "agent": job.agent,
            "state": "abandoned" if abandoned else job.state,
            "description": head_within(one_line(job.task.strip().partition("\n\n")[0], 80), 160)
            if detailed or job.state == "running"
            else None,
            "output": output,
            "output_bytes": written,
            "output_omitted_bytes": written - used if written > used else None,
            "exit_code": job.exit_code,
            "stop_reason": job.stop_reason,
            "settlement": status["settlement"]
            if abandoned
            else _short(job.settlement if detailed else None, 700),
            "resource_limit": job.resource_limit,
            "advice": job.advice and head_within(inert(job.advice), 700),
            "error": _short(job.error, 700),
            "folder": str(folder.root) if detailed and started else None,
            "branch": job.branch,
            "diffstat": job.diffstat,
            "cost_usd": round(job.cost_usd, 8) or None,
        }
        if job.question and status["liveness"] != "dead":
            shown |= {
                "question": head_within(inert(job.question), 1200),
                "answer_with": self._answer_with(run, job),
            }
        return _without_blanks(shown)

    def _answer_with(self, run: RunRecord, job: JobRecord) -> str:
        if job.question_kind == "approval":
            return f"a person runs: mur-mcp approve {run.id} --job {job.job} (or deny)"
        return (
            f"{resume_call(self._via, run.id, job.job)} "
            f"{'message=' if self._via == 'mcp' else '--message '}<answer>"
        )


def _cost(job: dict[str, Any]) -> int:
    return 2 + max(json_size(job), len(wording.job_lines(job).encode()))


def _output_share(coming: list[JobRecord], room: int, already_shown: int) -> int:
    """How much output the next job may show. One in trouble gets a fourfold share."""
    if coming[0].state in _TROUBLE:
        coming = coming[: max(1, _TROUBLES_PER_PAGE - already_shown)]
    weights = [4 if job.state in _TROUBLE else 1 for job in coming]
    spare = room - _FIELD_BYTES * len(coming)
    return max(_LEAST_OUTPUT * weights[0], spare * weights[0] // sum(weights))


def _short(text: str | None, size: int) -> str | None:
    return text and head_within(one_line(text, size), size)
