"""Which of a batch's jobs a resume runs again."""

from collections.abc import Sequence

from mur_mcp.errors import MurError
from mur_mcp.runs.request import JobGraph
from mur_mcp.runs.store import UNFINISHED, JobRecord

_BY_A_FAILURE = ("skipped", "fail_fast")


def jobs_to_rerun(
    jobs: Sequence[JobRecord], named: int | None, *, failed: bool, live: bool
) -> list[JobRecord]:
    """The named job, else the failed and what they skipped, else the interrupted; with their services.

    `jobs` is the whole batch. Raises if all that was asked for would only be skipped again.
    """
    graph = JobGraph([job.request for job in jobs])
    under_way = {job.job for job in jobs if live and job.state in UNFINISHED}
    if named is not None:
        wanted = {named}
    elif failed:
        wanted = {job.job for job in jobs if job.state == "failed" or job.stop_reason in _BY_A_FAILURE}
    else:
        wanted = {job.job for job in jobs if job.state in ("stopped", *UNFINISHED) or job.was_lost}
    wanted -= under_way
    chosen = _with_services(graph, wanted, under_way)
    held_back = _held_back(graph, jobs, chosen, under_way)
    if wanted and wanted <= held_back.keys():
        job, leader = jobs[min(wanted)], held_back[min(wanted)]
        remedy = "pass failed=true (--failed)" if leader.state == "failed" else f"resume {leader.label} first"
        raise MurError("E-ARG-006", f"{job.label} follows {leader.label}, which is {leader.state}", remedy)
    wanted -= held_back.keys()
    # A service that stopped for want of followers stays stopped while they do.
    unneeded = {service for job in held_back for service in graph.services(job)}
    wanted -= {job for job in unneeded if jobs[job].stop_reason in _BY_A_FAILURE}
    return [jobs[number] for number in sorted(_with_services(graph, wanted, under_way))]


def _with_services(graph: JobGraph, wanted: set[int], under_way: set[int]) -> set[int]:
    chosen, pending = set(wanted), list(wanted)
    for job in pending:
        needed = [each for each in graph.services(job) if each not in chosen and each not in under_way]
        chosen.update(needed)
        pending += needed
    return chosen


def _held_back(
    graph: JobGraph, jobs: Sequence[JobRecord], chosen: set[int], under_way: set[int]
) -> dict[int, JobRecord]:
    """Each chosen job that cannot start, with the job that is the cause."""
    held: dict[int, JobRecord] = {}
    followers: dict[int, list[int]] = {}
    for job in chosen:
        for leader in graph.waits_for(job):
            followers.setdefault(leader, []).append(job)
            if leader not in chosen and leader not in under_way and jobs[leader].state != "done":
                held[job] = jobs[leader]
    pending = list(held)
    for job in pending:
        for follower in followers.get(job, ()):
            if follower not in held:
                held[follower] = held[job]
                pending.append(follower)
    return held
