"""The views of a run that every way in reads: its handle, its summary, its jobs and its status."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

from mur_mcp.config.units import format_duration
from mur_mcp.errors import MurError, quoted
from mur_mcp.records.logs import bytes_written, read_tail
from mur_mcp.records.text import (
    REPLY_BYTES,
    fitting_items,
    fitting_warnings,
    head_within,
    inert,
    json_size,
    short_line,
    tail_within,
    timestamp,
    visible,
    without_blanks,
)
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.types import Handle, JobStatus, RecentRuns, RunSummary, Show, Status
from mur_mcp.runs.request import JobRequest, RunRequest, Via, resume_call
from mur_mcp.runs.store import UNFINISHED, AttemptRecord, JobRecord, RunRecord, Store, job_folder
from mur_mcp.runs.store.reader import LISTED_FIRST
from mur_mcp.runs.store.records import ChangeRecord

# In a run of up to this many, every job is shown in detail.
FEW_JOBS = 20
_MOST_JOBS = 80
_MOST_RUNS = 20
_LEAST_OUTPUT = 100
# With show=problems: for a failure that stands for several or a job that is running, and for any other.
_GLIMPSE_BYTES, _PROBLEM_BYTES = 240, 1200
# What a model is given of a command's output, unless it is no longer than the first of these.
_SHORT_BYTES, _PASSED_BYTES, _ALIKE_BYTES = 900, 600, 500
# Paging, and the hint that a server adds.
_RESERVED_BYTES = 550
_TROUBLES_PER_PAGE = 8
# About what a job takes besides its output.
_FIELD_BYTES = 560
_FACT_BYTES, _NOTES_BYTES, _OVERLAP_BYTES = 400, 1200, 150
_MOST_ALIKE, _MOST_FILES, _MOST_ATTEMPTS = 30, 4, 3
# The store keeps these for a job's latest attempt alone.
_OF_THE_LATEST: dict[str, Any] = dict.fromkeys(("resource_limit", "error", "advice", "branch", "diffstat"))
_TROUBLE = ("blocked", "failed", "stopped")


@dataclass(frozen=True)
class _Cursor:
    """Jobs are grouped by their state at `as_of`, so one that changes between pages is still listed."""

    as_of: int
    only_problems: bool = False
    group: int = 0
    after: int = -1
    listed: int = 0

    def __str__(self) -> str:
        return f"{self.as_of}.{self.group}.{self.after}.{self.listed}{'p' * self.only_problems}"

    @classmethod
    def parse(cls, text: str) -> "_Cursor":
        if not (match := re.fullmatch(r"([0-8]?[0-9]{1,18})\.([0-4])\.([0-9]{1,9})\.([0-9]{1,9})(p?)", text)):
            raise bad_cursor(text)
        return cls(int(match[1]), bool(match[5]), int(match[2]), int(match[3]), int(match[4]))


def bad_cursor(text: str) -> MurError:
    return MurError("E-ARG-001", f"cursor {quoted(text)} is not one of ours", "pass next_cursor as given")


class StatusReader:
    """Makes the views of runs and jobs, worded for one kind of caller. It only reads: the store, and logs.

    A status gives the run's counts, then as many jobs as fit a reply, those that need attention first.
    """

    def __init__(self, store: Store, abandon_after: float, via: Via) -> None:
        self._store, self._abandon_after, self._via = store, abandon_after, via
        self._known: dict[int, tuple[RunSummary, dict[int, float]]] = {}

    def status(self, run: RunRecord, cursor: str | None, show: Show = "all") -> Status:
        status = cast(Status, {**self._about(run)[0], **self._details(run), "jobs": []})
        first_page = _Cursor(self._store.last_change(run.key), show == "problems")
        at = _Cursor.parse(cursor) if cursor else first_page
        if run.fleet or at.only_problems:
            status.update(cast(Status, self._changes_of_run(run)))
        counts, jobs, retries = status["counts"], status["jobs"], self._store.request(run).retries
        if at.only_problems and counts.get("done") and not run.live:
            status["hint"] = "show=all gives the results of the jobs that passed"
        rows = list(islice(self._listing(run, at), _MOST_JOBS + 1))
        # Both forms are charged for whichever is larger.
        taken = max(json_size(status), len(wording.run_lines(status, details=True).encode()))
        room = REPLY_BYTES - _RESERVED_BYTES - taken
        detailed = show == "details" or sum(counts.values()) <= FEW_JOBS
        leaders: dict[int, JobStatus] = {}
        first_with_set: dict[tuple[int, ...], int] = {}
        for group, job in rows[:_MOST_JOBS]:
            shown = self._job(run, job, detailed=detailed or job.state in _TROUBLE)
            shown.update(cast(JobStatus, self._changes_of_job(run, job, first_with_set)))
            grouped = group < len(LISTED_FIRST) and (at.only_problems or job.state == "failed")
            alike = (
                self._store.jobs_like(run.key, job, at.as_of) if grouped and job.job not in leaders else []
            )
            size = _output_share([job for _, job in rows[len(jobs) :]], room, len(jobs))
            if at.only_problems:
                size = min(size, _GLIMPSE_BYTES if alike or job.state == "running" else _PROBLEM_BYTES)
                shown |= {"alike": alike[:_MOST_ALIKE]} if alike else {}
                shown |= {"alike_count": len(alike)} if len(alike) > _MOST_ALIKE else {}
            elif show != "details" and self._via == "mcp":
                one_of_several = bool(alike) or (counts.get("failed", 0) > 1 and "first_errors" in shown)
                size = min(
                    size, _worth(job, shown, one_of_several=one_of_several, repeats=job.job in leaders)
                )
            _add_output(shown, run, size)
            while not jobs and size > _LEAST_OUTPUT and _cost(shown) > room:
                _add_output(shown, run, size := max(_LEAST_OUTPUT, size // 2))
            if not at.only_problems and show != "details":
                leaders |= dict.fromkeys(alike, shown)
                if (leader := leaders.get(job.job)) and _adds_nothing(shown, leader):
                    shown["same_as"] = leader["job"]
            if retries and job.started:
                shown.setdefault("attempts", 1)
            if (cost := _cost(shown)) > room and jobs:
                break
            jobs.append(shown)
            room -= cost
            at = replace(at, group=group, after=job.job, listed=at.listed + 1 + len(alike) * at.only_problems)
        if len(jobs) < len(rows):
            hidden = ("done", "queued") if at.only_problems else ()
            total = sum(count for state, count in counts.items() if state not in hidden)
            status["jobs_left"], status["next_cursor"] = max(1, total - at.listed), str(at)
        return status

    def recent(self, cursor: str | None) -> RecentRuns:
        if cursor and not re.fullmatch("[0-9]{1,18}", cursor):
            raise bad_cursor(cursor)
        records = self._store.recent_runs(_MOST_RUNS + 1, int(cursor or 0))
        runs: list[RunSummary] = []
        for summary in map(self.listed, records[:_MOST_RUNS]):
            if runs and json_size([*runs, summary]) > REPLY_BYTES - 1000:
                break
            runs.append(summary)
        more = len(runs) < len(records)
        return {"runs": runs, "next_cursor": str(records[len(runs) - 1].key)} if more else {"runs": runs}

    def listed(self, run: RunRecord) -> RunSummary:
        """With what ran, and where: a fleet's goal, or a batch's first job."""
        if run.fleet:
            request = self._store.request(run)
            task, cwd = request.goal, request.cwd
        else:
            task, cwd = next(((job.task, job.cwd) for job in self._store.jobs(run.key, 1)), (None, None))
        about = without_blanks({"description": task and _brief_task(task), "cwd": short_line(cwd, 300)})
        return cast(RunSummary, {**self._summary(run), **about})

    def job(self, run: RunRecord, job: JobRecord, attempt: AttemptRecord | None = None) -> JobStatus:
        """Without its output. With an earlier `attempt`, as that one ended, and with that one's own cost."""
        if attempt:
            before = self._store.earlier_attempts(run.key, job.job)
            spent = max((each.cost_usd for each in before if each.attempt < attempt.attempt), default=0)
            if attempt.attempt < job.attempt:
                job = replace(job, **_OF_THE_LATEST, **vars(attempt), started=attempt.started_at is not None)
            job = replace(job, cost_usd=attempt.cost_usd - spent)
        return self._job(run, job, detailed=True)

    def _about(self, run: RunRecord) -> tuple[RunSummary, dict[int, float]]:
        """Its summary and its jobs' deadlines. They are read once, so make a reader for each answer."""
        if run.key not in self._known:
            self._known[run.key] = self._summary(run), self._store.deadlines(run.key)
        return self._known[run.key]

    def _job(self, run: RunRecord, job: JobRecord, *, detailed: bool) -> JobStatus:
        summary, ends = self._about(run)
        folder, dead = job_folder(run.folder, job.job), summary["liveness"] == "dead"
        shown = {
            "job": job.job,
            "name": short_line(job.name, 100, 300),
            "agent": job.agent,
            "state": job.state,
            "description": _brief_task(job.task) if detailed or job.state == "running" else None,
            "after": fitting_items(job.after, _FACT_BYTES) if detailed and job.after else None,
            "attempts": job.attempt - (not job.started) if job.attempt > 1 else None,
            "seconds": _seconds(job, run.last_sign_of_life(job.job) if dead else time.time()),
            "output": "",
            "output_bytes": job.output_bytes or (bytes_written(folder.result) if job.started else 0),
            "exit_code": job.exit_code,
            "stop_reason": job.stop_reason,
            "settlement": short_line(job.settlement, 700) if detailed else None,
            "resource_limit": job.resource_limit,
            "advice": job.advice and head_within(inert(job.advice), 700),
            "error": short_line(job.error, 700),
            "folder": str(folder.root) if detailed and job.started else None,
            "branch": job.branch,
            "diffstat": job.diffstat,
            "cost_usd": round(job.cost_usd, 8) or None,
            **{name: _fact(name, value) for name, value in job.facts.items()},
        }
        if summary["state"] == "abandoned" and job.state in UNFINISHED:
            shown |= {"state": "abandoned", "settlement": summary["settlement"]}
        if dead or job.state not in UNFINISHED:
            return cast(JobStatus, without_blanks(shown | dict.fromkeys(("url", "activity", "secret_input"))))
        if job.job in ends and not run.fleet:
            shown["seconds_left"] = _left(ends[job.job])
        if job.question:
            shown["question"] = head_within(visible(job.question), 1200)
            shown["answer_with"] = answer_with(self._via, run.id, job)
        elif job.ready:
            shown["ready"] = job.ready_at is not None
        return cast(JobStatus, without_blanks(shown))

    def _summary(self, run: RunRecord) -> RunSummary:
        counts, liveness, state, card = self._store.counts(run.key), run.liveness(), run.state, run.settlement
        waiting = run.standstill if liveness in ("alive", "stalled") else None
        if liveness == "dead":
            incomplete = f"— output may be incomplete · resume it: {resume_call(self._via, run.id)}"
            card = f"⚠ its server is gone {incomplete}"
            if run.owner.silent_for > self._abandon_after:
                state, silence = "abandoned", format_duration(round(run.owner.silent_for))
                card = f"⚠ abandoned: its server has been gone for {silence} {incomplete}"
                if lost := sum(counts.pop(name, 0) for name in UNFINISHED):
                    counts["abandoned"] = lost
        summary = {
            "run_id": run.id,
            "state": "blocked" if waiting == "blocked" else state,
            "liveness": liveness,
            "counts": counts,
            "started": timestamp(run.started_at),
            "ready": waiting == "serving" or None,
            "cost_usd": None if run.cost_usd is None else round(run.cost_usd, 8),
            "stop_reason": run.stop_reason,
            "settlement": short_line(card, 700, 1000),
            "fleet": run.fleet,
            "round": run.round,
        }
        return cast(RunSummary, without_blanks(summary))

    def _changes_of_job(
        self, run: RunRecord, job: JobRecord, first_with: dict[tuple[int, ...], int]
    ) -> dict[str, object]:
        """Sets that jobs share are described once. `first_with` has the job that did so, by their ids."""
        sets = _telling(self._store.change_sets(run.key, job.job)) if job.cwd and not run.fleet else []
        if not sets:
            return {}
        record = _summed(sets)
        if (first := first_with.setdefault(tuple(each.id for each in sets), job.job)) != job.job:
            return without_blanks({"changes": record.state, "shares_changes_with": first})
        if record.in_place and sets[0].attempt != job.attempt and len(sets) <= _MOST_ATTEMPTS:
            stats = (f"attempt {each.attempt}: {each.diffstat}" for each in sets if each.diffstat)
            record = replace(record, diffstat="; ".join(stats) or None)
        return self._changes(record)

    def _changes(self, record: ChangeRecord) -> dict[str, object]:
        others = [
            f"job {name or number}" if run_id == record.run_id else f"{run_id}/{name or number or 0}"
            for run_id, number, name, _ in self._store.overlapping(record)
        ]
        changed = [short_line(path, 100, 150) for path in record.paths]
        facts = {
            "changes": record.state,
            "diffstat": record.diffstat,
            "changed": changed or None,
            "changed_count": record.count if record.count > len(changed) else None,
            "change_notes": fitting_warnings(record.notes, _NOTES_BYTES) or None,
            "in_place": record.in_place or None,
            "overlapped": fitting_items(others, _OVERLAP_BYTES) or None,
        }
        return without_blanks(facts)

    def _changes_of_run(self, run: RunRecord) -> dict[str, object]:
        """A fleet's own, or what the jobs that a list of problems leaves out did to the user's folder."""
        if run.fleet:
            sets = _telling(self._store.change_sets(run.key, None))
            return self._changes(_summed(sets)) if sets else {}
        if self._store.request(run).isolation != "none":
            return {}
        sets = _telling(self._store.change_sets(run.key))
        facts = self._changes(_summed(sets)) if sets else {}
        return {name: fact for name, fact in facts.items() if name != "overlapped"}

    def _details(self, run: RunRecord) -> dict[str, object]:
        warnings = run.warnings
        if problem := self._store.problem:
            warnings = [f"this status may be out of date: {problem}", *warnings]
        lowest = self._store.jobs(run.key, 1) if run.fleet else []
        ends = self._about(run)[1].values() if run.fleet and run.live else ()
        cap = run.cost_cap if run.live else None
        details = {
            "seconds_left": _left(max(ends)) if ends else None,
            "usd_left": None if cap is None else round(max(0, cap - (run.cost_usd or 0)), 8),
            "activity": run.activity,
            "result": run.result and tail_within(inert(run.result), 1800),
            "branch": run.branch,
            "diffstat": run.diffstat,
            "check": next((job.job for job in lowest if job.job < 0), None),
            "flaky_jobs": self._store.flaky_jobs(run.key)[:50] or None,
            "warnings": fitting_warnings(warnings, 1500) or None,
        }
        return without_blanks(details)

    def _listing(self, run: RunRecord, start: _Cursor) -> Iterator[tuple[int, JobRecord]]:
        store, problems, limit = self._store, start.only_problems, _MOST_JOBS + 1
        for group in range(start.group, len(LISTED_FIRST) + 1):
            after = start.after if group == start.group else -1
            if group < len(LISTED_FIRST):
                state = LISTED_FIRST[group]
                jobs = store.jobs_that_were(
                    run.key, state, start.as_of, after, limit, one_of_each_kind=problems
                )
            else:
                jobs = store.remaining_jobs(run.key, start.as_of, after, limit, only_problems=problems)
            yield from ((group, job) for job in jobs)


def _cost(job: JobStatus) -> int:
    return 2 + max(json_size(job), len(wording.job_lines(job, True).encode()))


def _output_share(coming: list[JobRecord], room: int, already_shown: int) -> int:
    """How much output the next job may show. One in trouble gets a fourfold share."""
    if coming[0].state in _TROUBLE:
        coming = coming[: max(1, _TROUBLES_PER_PAGE - already_shown)]
    weights = [4 if job.state in _TROUBLE and job.started else 1 for job in coming]
    spare = room - _FIELD_BYTES * len(coming)
    return max(_LEAST_OUTPUT * weights[0], spare * weights[0] // sum(weights))


def _worth(job: JobRecord, shown: JobStatus, *, one_of_several: bool, repeats: bool) -> int:
    """How much of its output a model needs for its next step. An agent's output is its answer."""
    if repeats or one_of_several:
        return _GLIMPSE_BYTES if repeats else _ALIKE_BYTES
    if job.iterations or shown["output_bytes"] <= _SHORT_BYTES:
        return REPLY_BYTES
    if job.state == "done" or shown.get("ready"):
        return _PASSED_BYTES
    return _PROBLEM_BYTES if job.state == "running" or "first_errors" in shown else REPLY_BYTES


def _adds_nothing(job: JobStatus, leader: JobStatus) -> bool:
    """Jobs count as alike whatever numbers they print, and in a short output those may be the point."""
    return "first_errors" in job or "output_omitted_bytes" in job or job["output"] == leader["output"]


def _brief_task(task: str) -> str | None:
    return short_line(task.strip().partition("\n\n")[0], 80, 160)


def _add_output(job: JobStatus, run: RunRecord, size: int) -> None:
    if written := job["output_bytes"]:
        text, used = read_tail(job_folder(run.folder, job["job"]).result, size)
        cut, _, lines = text.partition("\n")
        if written > used and len(cut) < len(lines):  # it starts at a line, unless that costs most of it
            text, used = lines, used - len(cut.encode()) - 1
        job["output"] = text
        if written > used:
            job["output_omitted_bytes"] = written - used


def _left(deadline: float) -> int:
    return max(0, round(deadline - time.monotonic()))


def _seconds(job: JobRecord, now: float) -> float | None:
    return job.started_at and round(max(0, (job.ended_at or now) - job.started_at), 3)


def _fact(name: str, value: Any) -> object:
    if name == "first_errors":
        return [{**error, "line": head_within(error["line"], 250)} for error in value]
    if isinstance(value, dict):
        pairs = [
            (short_line(key, 150), short_line(each, 300)) for key, each in islice(value.items(), _MOST_FILES)
        ]
        more = [("…", f"and {len(value) - _MOST_FILES} more")] * (len(value) > _MOST_FILES)
        return dict(pairs + list(more)) or None
    if isinstance(value, list):
        return fitting_items(value, _FACT_BYTES) or None
    if isinstance(value, str):
        return short_line(value, _FACT_BYTES) or None
    if isinstance(value, float):
        return round(value, 3)
    return None if name in ("killed_leftovers", "secret_input") and not value else value


def answer_with(via: Via, run_id: str, job: JobRecord) -> str:
    if job.question_kind == "approval":
        return f"a person runs: mur-mcp approve {run_id} --job {job.job} (or deny)"
    return f"{resume_call(via, run_id, job.job)}, with your answer as {'--' * (via == 'cli')}message"


def _handle(run_id: str, status: str, via: Via, *, is_batch: bool = False) -> Handle:
    follow = f"mur_job_status run_id={run_id} wait_seconds=45{' show=problems' * is_batch}"
    follow = follow if via == "mcp" else f"mur-mcp status {run_id} --wait 45"
    return {"run_id": run_id, "status": status, "follow": follow}


def _for_call(
    run_id: str, status: str, request: RunRequest, jobs: int, total: int, warnings: Sequence[str]
) -> Handle:
    handle = _handle(run_id, status, request.via, is_batch=total > 1 and not request.fleet)
    about = {"fleet": request.fleet} if request.fleet else {"jobs": jobs}
    return cast(
        Handle, without_blanks({**handle, **about, "warnings": fitting_warnings(warnings, 6000) or None})
    )


def dispatched(plan: Plan, jobs: Sequence[JobRequest], *, resumed_of: int | None = None) -> Handle:
    """`resumed_of` is the size of a run of which `jobs` run again."""
    request = plan.request
    handle = _for_call(plan.run_id, "dispatched", request, len(jobs), resumed_of or len(jobs), plan.warnings)
    without_cwd = request.cwd is None if request.fleet else any(job.cwd is None for job in jobs)
    if without_cwd and resumed_of is None:
        handle["note"] = "no cwd was given, so the work happens in a new, empty folder"
        handle["note"] += "; pass --cwd . to work here" * (request.via == "cli")
    return handle


def existing(run: RunRecord, request: RunRequest, jobs: Sequence[JobRequest]) -> Handle:
    """A repeated call finds its live run. All else is refused, so no old result passes for new."""
    if run.live and run.digest == request.digest(jobs):
        return _for_call(run.id, "existing", request, len(jobs), len(jobs), run.warnings)
    how = "is running another call" if run.live else "has ended" if run.ended_at else "lost its server"
    began = timestamp(run.started_at)
    raise MurError("E-ARG-003", f"run_id {run.id} is in use: that run began at {began} and {how}")


def continued(run: RunRecord, via: Via, note: str) -> Handle:
    return {**_handle(run.id, "dispatched", via), "note": note}


def _telling(sets: list[ChangeRecord]) -> list[ChangeRecord]:
    """Those with anything to say. In place each attempt has its own, and a copy's latest holds them all."""
    sets = sets if sets and sets[-1].in_place else sets[-1:]
    return [each for each in sets if each.state or each.notes]


def _summed(sets: list[ChangeRecord]) -> ChangeRecord:
    if len(sets) == 1:
        return sets[0]
    by_path: dict[str, str] = {}
    for change in sorted((path for each in sets for path in each.paths), key=lambda p: p[:7] != "deleted"):
        by_path.setdefault(change.partition(" ")[2], change)
    states = {each.state for each in sets if each.state}
    states = {"half done"} if "half done" in states else states
    return replace(
        sets[-1],
        state="partly applied" if len(states) > 1 else next(iter(states), None),
        diffstat=f"{len(sets)} change sets",
        paths=list(by_path.values())[:_MOST_FILES],
        count=len(by_path) + sum(each.count - len(each.paths) for each in sets),
        notes=list(dict.fromkeys(note for each in sets for note in each.notes)),
    )
