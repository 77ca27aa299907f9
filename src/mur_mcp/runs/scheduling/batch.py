"""The jobs of one parallel_jobs call, and which of them a resume runs again."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import anyio

from mur_mcp.config.limits import Bound
from mur_mcp.errors import MurError, quoted
from mur_mcp.job.seam import JobSpec, Settlement, Stop
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.request import JobGraph
from mur_mcp.runs.scheduling.attempt import ProgressWatch, QueuedJob, Rerun
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.scheduling.endings import RESULTS_CHARS, Result
from mur_mcp.runs.scheduling.outside import ENDED_AS, OtherRuns, OutsideLeaders, original_code_warning
from mur_mcp.runs.scheduling.state_machine import State, Submission
from mur_mcp.runs.store import UNFINISHED, JobRecord, job_folder
from mur_mcp.workspace.workspace import InPlace, Isolated

_MOST_RESULTS = 50


class Batch:
    """The Workload whose jobs, and their order, the caller gave."""

    def __init__(
        self, driver: RunDriver, plan: Plan, graph: JobGraph, owners: OtherRuns, again: Rerun | None
    ) -> None:
        """With `again`, it goes on from where an earlier owner left it."""
        self._driver, self._graph, self._store = driver, graph, owners.store
        self._reporter, self._key = driver.reporter, driver.reporter.writer.key
        # Deadlines that were extended before their jobs began. None stands for every job.
        self._extended: dict[int | None, Bound] = {}
        # The attempts that work in a copy, and when each began.
        self._copies: dict[int, tuple[JobSpec, float]] = {}
        self._outside = OutsideLeaders(driver, graph, owners) if graph.all_outside else None
        driver.names = {number: job.name and quoted(job.name, 110) for number, job in enumerate(graph.jobs)}
        if again:
            self.rerun(plan, again, self._store.jobs(self._key))
        else:
            driver.submit([QueuedJob(n, job, plan, self._waits_for(n)) for n, job in enumerate(graph.jobs)])

    def rerun(self, plan: Plan, again: Rerun, left: Sequence[JobRecord] = ()) -> None:
        if self._outside:
            self._outside.observe()
        self._reporter.writer.requeue([job.job for job in again.jobs])
        known = [Submission(job.job, self._waits_for(job.job), bool(job.ready)) for job in left]
        ended = [(each, ENDED_AS.get(left[each.job].state, State.STOPPED)) for each in known]
        jobs = [QueuedJob.again(job, plan, self._waits_for(job.job), again.message) for job in again.jobs]
        self._driver.submit(jobs, ended)

    async def run(self) -> None:
        # A resume may come while the watchers are being cancelled.
        while self._outside and not self._driver.finished:
            async with anyio.create_task_group() as watchers:
                for name in self._graph.all_outside:
                    watchers.start_soon(self._outside.follow, name)
                await self._driver.until_finished()
                watchers.cancel_scope.cancel()
        await self._driver.until_finished()

    def assign(self, job: QueuedJob) -> tuple[JobSpec, ProgressWatch]:
        folder = self._reporter.folder
        follows = self._folders_followed(job.number) if job.plan.request.isolation != "none" else []
        spec = job.spec(folder, self._reporter.place(job.plan, job.request.cwd, job.number, follows))
        if job.request.ready and isinstance(spec.place, InPlace):
            # In its run's set, a service would keep that open for as long as it runs.
            spec = replace(spec, place=replace(spec.place, group=None))
        if job.plan.request.ports == "private":
            spec = replace(spec, loopback=f"{folder.name}-{self._graph.loopback_of(job.number)}")
        if self._outside:
            spec = self._outside.connected(job.number, spec)
        if isinstance(spec.place, Isolated):
            self._copies[job.number] = (spec, time.time())
            self._warn_of_original_code(job.number)
        longer = self._extended.get(job.number) or self._extended.get(None)
        if longer and longer.value and spec.deadline and longer.value > spec.deadline[0]:
            spec = replace(spec, deadline=(longer.value, Stop.at(longer)))
        if job.after and spec.capsule.kind == "agent":
            spec = self._with_results(job, spec)
        stuck = job.plan.bounds[job.request.agent].stuck
        return spec, ProgressWatch(stuck, self._reporter.clock, self._reporter.warn)

    def ended(self, job: QueuedJob, ending: Settlement) -> None:
        self._extended.pop(job.number, None)
        if job.number in self._copies:
            self._warn_of_original_code(job.number)
            del self._copies[job.number]

    def stopped(self, stop: Stop) -> None:
        """A batch ends as its jobs did."""

    def extend(self, deadline: Bound, job: int | None) -> None:
        assert deadline.value
        self._extended[job] = deadline
        for running in self._driver.running.values():
            if job in (None, running.number):
                running.extend(deadline.value, Stop.at(deadline))

    def _waits_for(self, job: int) -> tuple[int | str, ...]:
        return (*self._graph.waits_for(job), *self._graph.outside(job))

    def _folders_followed(self, job: int) -> list[Path]:
        """A copy starts from the changes of the jobs that it follows."""
        folders = []
        for leader in self._graph.finished_leaders(job):
            if isinstance(leader, int):
                folders.append(job_folder(self._reporter.folder, leader).root)
            elif self._outside:
                folders += self._outside.folders_behind(leader)
        return folders

    def _warn_of_original_code(self, job: int) -> None:
        if text := original_code_warning(self._store, *self._copies[job]):
            self._reporter.warn(text)

    def _with_results(self, job: QueuedJob, spec: JobSpec) -> JobSpec:
        numbers = self._graph.waits_for(job.number)
        names = [name for name in self._graph.outside(job.number) if name in job.request.after]
        own = self._store.jobs_numbered(self._key, numbers[:_MOST_RESULTS])
        leaders = [(each.label, self._reporter.folder, each) for each in own]
        for name in names[: _MOST_RESULTS - len(own)]:
            if found := self._outside and self._outside.find(name):
                leaders.append((name, found[0].folder, found[1]))
        share = RESULTS_CHARS // max(1, len(leaders))
        reports = [
            f"{title}: a service, ready on {each.ready}"
            if each.ready
            else Result.of(each, folder, 4 * share).report(title, share)
            for title, folder, each in leaders
        ]
        if more := len(numbers) + len(names) - len(leaders):
            reports.append(f"{more} more are not shown; none of them failed.")
        given = "\n\n".join(["The results of the jobs that this one follows:", *reports])
        # A resumed agent goes on from its saved conversation, which holds their earlier results.
        stale = job.attempt > 1 and any(each.attempt > 1 and not each.ready for _, _, each in leaders)
        message = "\n\n".join(filter(None, (spec.message, given))) if stale else spec.message
        return replace(spec, task=f"{spec.task}\n\n{given}", message=message)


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
