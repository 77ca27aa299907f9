"""Replies as text. Some clients show the model only this form, so it says all that the other does."""

from collections.abc import Mapping
from typing import Any

from mur_mcp.records.text import fenced

Fields = Mapping[str, Any]

_JOB_FACTS = (
    *("exit_code", "stop_reason", "ready", "attempts", "flaky", "seconds", "cpu_seconds"),
    *("peak_memory_bytes", "killed_leftovers", "cost_usd", "output_bytes"),
)
_JOB_NOTES = (
    *("answer_with", "note", "activity", "url", "denied_hosts", "refused_calls", "tmp_writes"),
    *("branch", "diffstat", "ignored", "folder"),
)


def _labelled(fields: Fields, *names: str) -> list[str]:
    return [f"{name}: {_shown(fields[name])}" for name in names if name in fields]


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {each}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def counts_text(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items()) or "none yet"


def run_lines(run: Fields) -> str:
    facts = _labelled(run, "ready", "fleet", "round", "cost_usd", "stop_reason", "started")
    lines = [f"run {run['run_id']} — state: {run['state']}, liveness: {run['liveness']}"]
    lines += [" · ".join([f"jobs: {counts_text(run['counts'])}", *facts])]
    lines += [*filter(None, [run.get("settlement")]), *run.get("warnings", ())]
    lines += _labelled(run, "description", "cwd", "activity", "branch", "diffstat", "flaky_jobs", "hint")
    if "check" in run:
        lines.append(f"check: its output is job {run['check']}")
    if "result" in run:
        lines += ["result:", fenced(run["result"])]
    return "\n".join(lines)


def job_lines(job: Fields) -> str:
    facts = [job["state"], *_labelled(job, *_JOB_FACTS)]
    lines = [f"job {job['job']} ({job['agent']}) — {', '.join(facts)}"]
    lines += _labelled(job, "name", "description", "alike", "alike_count")
    if job["state"] != "done":
        lines += filter(None, [job.get("settlement"), job.get("error")])
    if "first_errors" in job:
        errors = (f"{error['offset']}: {error['line']}" for error in job["first_errors"])
        lines += ["first_errors, each after its offset:", fenced("\n".join(errors))]
    if "output_omitted_bytes" in job:
        lines.append(f"the end of its output ({job['output_omitted_bytes']} earlier bytes left out):")
    if job["output"]:
        lines.append(fenced(job["output"]))
    lines += [job["advice"]] if "advice" in job else _labelled(job, "resource_limit")
    if "question" in job:
        lines += ["question:", fenced(job["question"])]
    return "\n".join([*lines, *_labelled(job, *_JOB_NOTES)])


def status_text(status: Fields) -> str:
    parts = [run_lines(status), *map(job_lines, status["jobs"])]
    if "next_cursor" in status:
        parts.append(f"{status['jobs_left']} more jobs are not shown · next_cursor: {status['next_cursor']}")
    return "\n\n".join(parts)


def recent_text(recent: Fields) -> str:
    parts = [run_lines(run) for run in recent["runs"]] or ["no runs yet"]
    return "\n\n".join([*parts, *_labelled(recent, "next_cursor")])


def handle_text(handle: Fields) -> str:
    heading = f"run {handle['run_id']} — state: running, liveness: alive"
    facts = " · ".join(_labelled(handle, "status", "jobs", "fleet"))
    notes = [*_labelled(handle, "note"), *handle.get("warnings", ()), *_labelled(handle, "follow")]
    return "\n".join([heading, facts, *notes])


def page_text(page: Fields) -> str:
    about = _labelled(page, "job", "attempt", "file", "path", "state", "stop_reason", "total_bytes")
    rest = _labelled(page, "dropped_bytes", "omitted_bytes", "next_offset", "note")
    heading = " · ".join([f"run {page['run_id']}", *about, *rest])
    return "\n".join([heading, fenced(page["text"]), *filter(None, [page.get("settlement")])])


def applied_text(applied: Fields) -> str:
    facts = _labelled(applied, "job", "cwd", "files_count", "already_applied")
    lines = [" · ".join([f"run {applied['run_id']} — applied", *facts])]
    lines += [fenced("\n".join(applied["files"]))] if applied["files"] else []
    return "\n".join([*lines, *applied.get("warnings", ())])


def _entry_lines(entry: Fields) -> str:
    lines = [f"{entry['name']} ({entry['kind']}) {entry.get('description', '')}".rstrip()]
    listed = ("members", "tools", "limits", "resources", "router", "goal", "done_when", "model", "network")
    details = _labelled(entry, *filter(entry.get, listed), "file", "cannot_start")
    return "\n".join([*lines, *(f"  {line}" for line in (*details, *entry.get("warnings", ())))])


def catalog_text(catalog: Fields) -> str:
    parts = [*map(_entry_lines, (*catalog["capsules"], *catalog["fleets"])), *catalog.get("warnings", ())]
    return "\n".join([*parts, *_labelled(catalog, "left_out", "next_cursor")])
