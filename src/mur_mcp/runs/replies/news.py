"""Cutting the status of a run that is still going down to what its reader has not been given yet."""

from collections.abc import Mapping
from typing import cast

from mur_mcp.records.logs import read_tail
from mur_mcp.records.text import REPLY_BYTES
from mur_mcp.runs.replies.types import JobStatus, Status
from mur_mcp.runs.store import RunRecord, job_folder

# A change in these is no news: time passes, and output is compared by itself.
_PASSING = ("seconds", "seconds_left", "output", "output_bytes", "output_omitted_bytes", "same_as")


def only_news(status: Status, run: RunRecord, earlier: Status, given: Mapping[int, JobStatus]) -> Status:
    """Every job keeps its entry and its state. `given` is the last entry that the reader got for each."""
    news = cast(Status, {**status, "jobs": [], "unchanged": []})
    for job in status["jobs"]:
        before = given.get(job["job"])
        same_attempt = before and before.get("attempts", 1) == job.get("attempts", 1)
        news["jobs"].append(entry := _new_output(job, before, run) if before and same_attempt else job)
        # A question is repeated until it is answered.
        if before and _facts(job) == _facts(before) and not entry["output"] and "question" not in job:
            news["unchanged"].append(job["job"])
    if warnings := [each for each in news.pop("warnings", ()) if each not in earlier.get("warnings", ())]:
        news["warnings"] = warnings
    for name in ("result", "hint"):
        if status.get(name) == earlier.get(name):
            cast(dict[str, object], news).pop(name, None)
    return news


def _facts(job: JobStatus) -> dict[str, object]:
    return {name: value for name, value in job.items() if name not in _PASSING}


def _new_output(job: JobStatus, before: JobStatus, run: RunRecord) -> JobStatus:
    seen, output = before["output_bytes"], job["output"]
    added, used = "", 0
    if job["output_bytes"] > seen:
        added, used = read_tail(job_folder(run.folder, job["job"]).result, REPLY_BYTES, seen)
    # An agent starts its log anew and a terminal redraws its end, so the text must prove that it only grew.
    if not (output.endswith(added) and before["output"].endswith(output[: len(output) - len(added)])):
        return job
    omitted = job["output_bytes"] - used
    return (
        {**job, "output": added, "output_omitted_bytes": omitted, "output_given_bytes": seen} if seen else job
    )
