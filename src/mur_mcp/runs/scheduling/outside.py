"""A batch's ties to other runs: the jobs there that its own follow, and the services that they can reach."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import anyio

from mur_mcp.errors import MurError
from mur_mcp.files import real
from mur_mcp.job.seam import JobSpec
from mur_mcp.runs.request import JobGraph
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.scheduling.state_machine import Observed, State
from mur_mcp.runs.store import UNFINISHED, JobRecord, RunRecord, Store, job_folder
from mur_mcp.workspace.git import project_of
from mur_mcp.workspace.workspace import Isolated

ENDED_AS = {"done": State.DONE, "failed": State.FAILED}


class OtherRuns(Protocol):
    """Reaching the owners of other runs."""

    store: Store

    def is_own(self, run: RunRecord) -> bool: ...

    async def hold(self, run: RunRecord, service: int) -> None: ...

    async def wait_until(
        self, run: RunRecord, seconds: float, until: Callable[[RunRecord], bool]
    ) -> RunRecord: ...


class OutsideLeaders:
    """The jobs of other runs that a batch follows, whichever server owns them.

    It tells the driver how each stands, and keeps each service from being dismissed while the batch lasts.
    """

    def __init__(self, driver: RunDriver, graph: JobGraph, owners: OtherRuns) -> None:
        self._driver, self._graph, self._owners, self._store = driver, graph, owners, owners.store
        self._states: dict[str, State] = {}
        self.observe()
        found = [(name, self.find(name)) for name in graph.all_outside]
        private = {name for name, each in found if each and each[1].ready and self._is_private(*each)}
        jobs = range(len(graph.jobs))
        # A service and its followers here share one loopback, so one of them makes it private for all.
        self._private_groups = {
            graph.loopback_of(job) for job in jobs if private.intersection(graph.outside(job))
        }

    def find(self, name: str) -> tuple[RunRecord, JobRecord] | None:
        """None if its run has been forgotten."""
        try:
            return self._store.outside_job(name)
        except MurError:
            return None

    def observe(self) -> None:
        for name in self._graph.all_outside:
            self._observe(name)

    async def follow(self, name: str) -> None:
        while found := self.find(name):
            run, job = found
            async with anyio.create_task_group() as holding:
                if job.ready and run.live:
                    holding.start_soon(self._owners.hold, run, job.job)
                await self._until_taken_over(name, run)
                holding.cancel_scope.cancel()
        self._observe(name)

    def connected(self, job: int, spec: JobSpec) -> JobSpec:
        """It joins a service's private loopback if it can. Otherwise, the ports are forwarded to its own."""
        graph, group = self._graph, self._graph.loopback_of(job)
        services = [each for each in map(self.find, graph.outside(job)) if each and each[1].ready]
        if not (spec.loopback or group in self._private_groups):
            return spec
        key = f"{self._driver.reporter.folder.name}-{group}"
        joinable = [each.loopback for run, each in services if each.loopback and self._owners.is_own(run)]
        if joinable and not (spec.ready or graph.services(job)):
            key = joinable[0]
        forwards = {port: at for _, each in services if each.loopback != key for port, at in each.ports}
        return replace(spec, loopback=key, forwards=tuple(forwards.items()))

    def folders_behind(self, name: str) -> list[Path]:
        """Of the jobs whose changes a copy starts from, if it follows that one."""
        if not (found := self.find(name)):
            return []
        run, job = found
        if run.fleet or not job.ready:
            return [job_folder(run.folder, None if run.fleet else job.job).root]
        folders = []
        for leader in JobGraph([each.request for each in self._store.jobs(run.key)]).finished_leaders(
            job.job
        ):
            folders += (
                self.folders_behind(leader)
                if isinstance(leader, str)
                else [job_folder(run.folder, leader).root]
            )
        return folders

    def _is_private(self, run: RunRecord, job: JobRecord) -> bool:
        """One that has not started may yet get a private loopback from a service that it follows."""
        if job.started:
            return bool(job.loopback)
        return self._store.request(run).ports == "private" or any("/" in name for name in job.after)

    async def _until_taken_over(self, name: str, run: RunRecord) -> None:
        def is_over(now: RunRecord) -> bool:
            self._observe(name)
            return now.attempt != run.attempt

        try:
            await self._owners.wait_until(run, math.inf, is_over)
        except MurError as error:
            if error.code != "E-ARG-002":
                raise

    def _observe(self, name: str) -> None:
        found, state = self.find(name), State.STOPPED
        if found and found[1].state not in UNFINISHED:
            state = ENDED_AS.get(found[1].state, State.STOPPED)
        elif found and found[0].live:
            state = State.SERVING if found[1].serving else State.WAITING
        if self._states.get(name) is not state:
            self._states[name] = state
            self._driver.handle(Observed(name, bool(found and found[1].ready), state))


def original_code_warning(store: Store, spec: JobSpec, since: float | None = None) -> str | None:
    """A check in a copy can pass against a server that runs the project's unchanged files."""
    if not isinstance(spec.place, Isolated) or not (
        spec.loopback or spec.capsule.manifest.capabilities.network.open
    ):
        return None
    project = project_of(spec.place.cwd)
    for run, job in store.services_since(since or time.time()):
        reached = job.loopback == spec.loopback or set(job.ports).intersection(spec.forwards)
        same = job.cwd and project_of(real(Path(job.cwd).expanduser())) == project
        if reached and same and store.request(run).isolation == "none":
            return (
                f"⚠ isolated jobs can reach {run.id}/{job.name or job.job}, a service that runs the "
                "project's own files and not their changes · start it in the same call, with ports: private"
            )
    return None
