"""Replies as text, which is what a model pays for. It says what matters, and `show=details` says the rest."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from mur_mcp.config.units import format_duration
from mur_mcp.records.text import fenced

Fields = Mapping[str, Any]

_NOTABLE_SECS = 10
_MOST_RANGE_CHARS = 60
_JOB_FACTS = ("exit_code", "stop_reason", "ready", "attempts", "flaky", "killed_leftovers", "cost_usd")
_JOB_DETAILS = ("agent", "seconds", "seconds_left", "cpu_seconds", "peak_memory_bytes", "output_bytes")
_JOB_NOTES = ("answer_with", "note", "activity", "url", "wrong_port", "secret_input", "denied_hosts")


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


def run_lines(run: Fields, details: bool = False) -> str:
    liveness = f", liveness: {run['liveness']}" * (details or run["liveness"] != "n/a")
    facts = _labelled(run, "ready", "fleet", "round", "cost_usd", "stop_reason")
    facts += _labelled(run, "started", "seconds_left", "usd_left") if details else []
    heading = f"run {run['run_id']} — state: {run['state']}{liveness}"
    lines = [" · ".join([heading, f"jobs: {counts_text(run['counts'])}", *facts])]
    # A batch's settlement repeats its counts or its one job's, unless it has a remedy of its own.
    repeats = any(job.get("settlement") == run.get("settlement") for job in run.get("jobs", ()))
    is_plain = run["state"] in ("done", "failed") and run["counts"].keys() <= {"done", "failed"}
    if details or "fleet" in run or not (repeats or is_plain):
        lines += filter(None, [run.get("settlement")])
    lines += run.get("warnings", ())
    lines += _labelled(run, "description", "cwd", "activity", "flaky_jobs", "hint")
    lines += _change_lines(run)
    if "check" in run:
        lines.append(f"check: its output is job {run['check']}")
    if "result" in run:
        lines += ["result:", fenced(run["result"])]
    return "\n".join(lines)


def job_lines(job: Fields, details: bool = False, *, alone: bool = False) -> str:
    lines = [_job_heading(job, details), *_labelled(job, "alike", "alike_count")]
    told_apart = (
        alone or "name" in job or job["state"] == "done" or "same_as" in job or "output_given_bytes" in job
    )
    lines += (
        _labelled(job, "description", "after")
        if details
        else _labelled(job, *["description"] * (not told_apart))
    )
    if details or "same_as" not in job:
        lines += _ending_lines(job, details)
    if "question" in job:
        lines += ["question:", fenced(job["question"])]
    lines += _labelled(job, *_JOB_NOTES, "refused_calls") + _change_lines(job)
    if "tmp_files" in job:
        files = (f"{seen} → {path}" for seen, path in job["tmp_files"].items())
        lines += ["tmp_files, each with its path on the host:", fenced("\n".join(files))]
    return "\n".join(lines + (_labelled(job, "tmp_writes", "folder") if details else []))


def _change_lines(owner: Fields) -> list[str]:
    if "shares_changes_with" in owner:
        return []
    state = f" · changes: {owner['changes']}" if "changes" in owner else ""
    subject = "changed while it ran" if "in_place" in owner else "diffstat"
    lines = _labelled(owner, "branch")
    lines += [f"{subject}: {owner['diffstat']}{state}"] if "diffstat" in owner else []
    if named := owner.get("changed"):
        rest = owner.get("changed_count", len(named)) - len(named)
        lines.append(", ".join(named) + f", and {rest} more" * bool(rest))
    return [*lines, *_labelled(owner, "overlapped", "ignored"), *owner.get("change_notes", ())]


def _job_heading(job: Fields, details: bool) -> str:
    state = job["state"] + (f" like job {job['same_as']}" if "same_as" in job else "")
    # That a command which passed exited with 0, at its first try, goes without saying.
    usual = () if details else (("exit_code", 0), ("attempts", 1))
    facts = _labelled(job, *(name for name in _JOB_FACTS if (name, job.get(name)) not in usual))
    if details:
        facts += _labelled(job, *_JOB_DETAILS)
    else:
        facts += _labelled(job, "peak_memory_bytes") if "resource_limit" in job else []
        facts += [format_duration(round(job["seconds"]))] if job.get("seconds", 0) >= _NOTABLE_SECS else []
        if job.get("ready") and "seconds_left" in job:
            facts.append(f"its deadline ends it in {format_duration(job['seconds_left'])}")
    name = job.get("name") or (job["agent"] != "shell" and job["agent"])
    return f"job {job['job']}{f' ({name})' if name else ''} — {', '.join([state, *facts])}"


def _ending_lines(job: Fields, details: bool) -> list[str]:
    exited = job["state"] == "failed" and 0 < job.get("exit_code", 0) < 128 and "resource_limit" not in job
    lines = [] if job["state"] == "done" or (exited and not details) else [job.get("settlement")]
    if "error" in job and job["error"] not in "".join(filter(None, lines)):
        # A failure's card is its error, cut short.
        lines = [*lines * (job["state"] != "failed" or details), job["error"]]
    errors = [each for each in job.get("first_errors", ()) if details or each["line"] not in job["output"]]
    if errors:
        listed = "\n".join(f"{error['offset']}: {error['line']}" for error in errors)
        lines += ["first_errors, each after its offset:", fenced(listed)]
    if "output_given_bytes" in job:
        lines += [f"new output, from offset {job['output_omitted_bytes']}:"] * bool(job["output"])
    elif "output_omitted_bytes" in job:
        lines.append(f"the end of its output ({job['output_omitted_bytes']} earlier bytes left out):")
    lines += [fenced(job["output"])] if job["output"] else []
    lines += [job["advice"]] if "advice" in job else _labelled(job, "resource_limit")
    return list(filter(None, lines))


def status_text(status: Fields, details: bool = False) -> str:
    alone, unchanged = sum(status["counts"].values()) == 1, status.get("unchanged", ())
    parts, quiet = [run_lines(status, details)], []
    for job in status["jobs"]:
        text = job_lines(job, details, alone=alone)
        if job["job"] in unchanged or (not alone and text == f"job {job['job']} — {job['state']}"):
            quiet.append(job)
        else:
            parts.append(text)
    # The counts give every state, also when this list is too long to be worth its room.
    if quiet and len(listed := _by_state(quiet)) <= (_MOST_RANGE_CHARS if unchanged else 1000):
        parts.append(f"{'nothing new' if unchanged else 'no output'} from jobs: {listed}")
    if unchanged or any("output_given_bytes" in job for job in status["jobs"]):
        parts.append("for what you were given before: call with no wait")
    if "next_cursor" in status:
        parts.append(f"{status['jobs_left']} more jobs · next_cursor: {status['next_cursor']}")
    return "\n".join(parts)


def _by_state(jobs: Sequence[Fields]) -> str:
    states = dict.fromkeys(job["state"] for job in jobs)
    return "; ".join(
        f"{_ranges(job['job'] for job in jobs if job['state'] == each)} {each}" for each in states
    )


def _ranges(numbers: Iterable[int]) -> str:
    spans = [
        [n for _, n in span] for _, span in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])
    ]
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def recent_text(recent: Fields) -> str:
    parts = [f"{run_lines(run)}\nstarted: {run['started']}" for run in recent["runs"]] or ["no runs yet"]
    return "\n\n".join([*parts, *_labelled(recent, "next_cursor")])


def handle_text(handle: Fields) -> str:
    heading = f"run {handle['run_id']} — state: running, liveness: alive"
    facts = " · ".join(_labelled(handle, "status", "jobs", "fleet"))
    notes = [*_labelled(handle, "note"), *handle.get("warnings", ()), *_labelled(handle, "follow")]
    answer = ["answer:", fenced(handle["answer"])] if "answer" in handle else []
    return "\n".join([f"{heading} · {facts}", *(answer or notes)])


def page_text(page: Fields) -> str:
    about = _labelled(page, "job", "attempt", "file", "path", "state", "stop_reason", "total_bytes")
    rest = _labelled(page, "dropped_bytes", "omitted_bytes", "next_offset", "note")
    heading = " · ".join([f"run {page['run_id']}", *about, *rest])
    return "\n".join([heading, fenced(page["text"]), *filter(None, [page.get("settlement")])])


def applied_text(applied: Fields) -> str:
    return _merge_text(applied, "applied")


def undone_text(undone: Fields) -> str:
    return _merge_text(undone, "undone, but see below" if "warnings" in undone else "undone")


def _merge_text(merge: Fields, outcome: str) -> str:
    facts = _labelled(merge, "job", "cwd", "files_count")
    facts += [f"{merge['already_applied']} were so already"] if merge["already_applied"] else []
    lines = [" · ".join([f"run {merge['run_id']} — {outcome}", *facts])]
    lines += [fenced("\n".join(merge["files"]))] if merge["files"] else []
    return "\n".join([*lines, *merge.get("warnings", ())])


def _entry_lines(entry: Fields) -> str:
    lines = [f"{entry['name']} ({entry['kind']}) {entry.get('description', '')}".rstrip()]
    listed = ("members", "tools", "limits", "resources", "router", "goal", "done_when", "model", "network")
    details = _labelled(entry, *filter(entry.get, listed), "file", "cannot_start")
    return "\n".join([*lines, *(f"  {line}" for line in (*details, *entry.get("warnings", ())))])


def catalog_text(catalog: Fields) -> str:
    parts = [*map(_entry_lines, (*catalog["capsules"], *catalog["fleets"])), *catalog.get("warnings", ())]
    return "\n".join([*parts, *_labelled(catalog, "left_out", "next_cursor")])
