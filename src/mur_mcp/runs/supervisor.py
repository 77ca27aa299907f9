"""What the MCP tools and the command line can do with runs, whichever process owns them."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import anyio

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.home import Home
from mur_mcp.config.limits import Limits
from mur_mcp.config.settings import Settings
from mur_mcp.errors import MurError, quoted
from mur_mcp.files import real
from mur_mcp.job.machine import Clock, open_machine
from mur_mcp.job.seam import Settlement
from mur_mcp.runs import upkeep
from mur_mcp.runs.engine import Engine
from mur_mcp.runs.job_files import RunChanges
from mur_mcp.runs.ownership.owners import Answerer, Command, OnChange, answering
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.replies.status import StatusReader, dispatched, existing
from mur_mcp.runs.replies.types import AppliedChanges, Handle, RecentRuns, RunSummary, Show, Status
from mur_mcp.runs.request import (
    Caller,
    JobGraph,
    JobRequest,
    RunRequest,
    Via,
    check_jobs,
    check_run_id,
    check_text,
    require_attempt,
)
from mur_mcp.runs.resuming import Resumption
from mur_mcp.runs.scheduling.attempt import stop_for
from mur_mcp.runs.store import UNFINISHED, JobRecord, RunRecord, Store
from mur_mcp.runs.store.database import prepare
from mur_mcp.sandbox.cgroups.delegation import sweep_dead_servers

Until = Literal["end", "failure"]

_CANCEL_SECS = 15
# Each has a connection to its owner.
_MOST_OUTSIDE = 50
# What a status spends on saving the changes that a dead server left.
_SAVE_SECS = 10
# And what a dispatch does.
_LATE_SAVE_SECS = 0.5
_EXIT_GRACE_SECS = 0.15


class Supervisor:
    """One caller's view of all runs, and the only way in to them for the tools, the page and the commands.

    It reads the store, starts runs on this process's Engine, and sends commands to the owners of others.
    A job is named by its number or its name.
    """

    def __init__(self, engine: Engine, via: Via, capsule_folders: Sequence[Path], attended: bool) -> None:
        self.engine, self.machine, self.via = engine, engine.machine, via
        self._folders = tuple(real(folder) for folder in capsule_folders)
        self._caller = Caller(via=via, attended=attended, capsule_folders=tuple(map(str, self._folders)))
        # For each run's folder, how many of its questions this caller has been shown.
        self._questions_shown: dict[Path, int] = {}

    @property
    def store(self) -> Store:
        return self.engine.store

    @property
    def busy(self) -> bool:
        """Whether this process owns a run that has not ended."""
        return self.engine.busy

    def acting_as(self, via: Via) -> "Supervisor":
        """The same runs, with another caller's authority."""
        return Supervisor(self.engine, via, self._folders, attended=False)

    def catalog(self) -> Catalog:
        return Catalog(self.engine.home, self._folders)

    def settings_or_defaults(self) -> Settings:
        return _settings_or_defaults(self.catalog())

    def request(self, **call: Any) -> RunRequest:
        return RunRequest(**dict(self._caller), **call)

    async def dispatch(
        self, request: RunRequest, jobs: Sequence[JobRequest] = (), run_id: str | None = None
    ) -> Handle:
        if request.fleet is None:
            check_jobs(jobs)
        elif request.goal is not None:
            check_text(request.goal, "goal")
        if run_id is None:
            run_id = f"{'fleet' if request.fleet else 'run'}-{os.urandom(5).hex()}"
        else:
            check_run_id(run_id)
        if any(job.after for job in jobs):
            await self.store.catch_up()
        if not self.store.find(run_id):
            graph, plan = JobGraph(jobs), await self.engine.plan(run_id, request, jobs)
            self._check_outside(plan, graph)
            # Otherwise this run's changes would join the set that a dead server left open there.
            for dead in self.store.dead_runs_in_place() if plan.cwds else ():
                with anyio.move_on_after(_LATE_SAVE_SECS):
                    await upkeep.save_left_work(self.store, self.machine, dead)
            if driver := await self.engine.start(plan, graph):
                return dispatched(await self.engine.prepare(driver, plan, jobs), jobs)
        return existing(self.store.run(run_id), request, jobs)

    async def status(
        self,
        run_id: str,
        wait: float = 0,
        cursor: str | None = None,
        on_change: OnChange | None = None,
        *,
        until: Until = "end",
        show: Show = "all",
    ) -> Status:
        run = await self._run(run_id)
        if wait:
            run = await self.engine.owners.wait_until(
                run, wait, lambda run: self._needs_caller(run, until), on_change
            )
        store = self.store
        if run.liveness() != "alive" and run.owner.liveness() == "dead":
            with anyio.move_on_after(_SAVE_SECS):
                await upkeep.save_left_work(store, self.machine, run)
        with store.snapshot():
            run = store.run(run_id)
            if run.asked:
                self._questions_shown[run.folder] = run.asked
            return self.views().status(run, cursor, show)

    async def recent(self, cursor: str | None = None) -> RecentRuns:
        await self.store.catch_up()
        return self.views().recent(cursor)

    def summary(self, run: RunRecord) -> RunSummary:
        return self.views().listed(run)

    async def cancel(self, run_id: str, job: int | str | None = None, attempt: int | None = None) -> Status:
        run, store, owners = await self._run(run_id), self.store, self.engine.owners
        number = None if job is None else store.job(run, job).job
        require_attempt(number, attempt, None if number is None else store.job(run, number).attempt)

        def ended(run: RunRecord) -> bool:
            return not run.live or (number is not None and store.job(run, number).state not in UNFINISHED)

        patience = _CANCEL_SECS + self.settings_or_defaults().runs.stop_grace
        if run.live:
            await owners.send(run, Command(verb="cancel", caller=self._caller, job=number, attempt=attempt))
            run = await owners.wait_until(run, patience, ended)
        if run.liveness() == "dead":
            await self._cancel_dead(run, number)
        elif not ended(run):
            raise MurError(
                "E-ARG-006", f"run {run.id} was told to stop, and has not ended after {patience:g}s"
            )
        return await self.status(run_id)

    async def resume(
        self,
        run_id: str,
        job: int | str | None,
        message: str | None,
        limits: Limits,
        *,
        failed: bool = False,
        restart: bool = False,
        attempt: int | None = None,
        wait: float = 0,
        own_environment: bool = False,
    ) -> Handle:
        run = await self._run(run_id)
        is_for_one = (message is not None or restart or attempt) and not (failed or run.fleet)
        if job is None and is_for_one and len(self.store.jobs(run.key, 2)) == 1:
            job = 0
        named = None if job is None else self.store.job(run, job)
        if message is not None:
            # For a terminal, an empty message is the Enter key.
            check_text(message, "message", may_be_empty=bool(named and named.terminal))
        options = (failed, restart, attempt, wait, own_environment)
        return await Resumption(self.engine, self._caller, run, named, message, limits, *options).carry_out()

    def why_no_resume(self, run: RunRecord, job: JobRecord | None, failed: bool = False) -> str | None:
        try:
            Resumption(self.engine, self._caller, run, job, None, Limits(), failed).check_rerun()
        except MurError as error:
            return f"{error.what} — {error.remedy}"
        return None

    async def apply(
        self,
        run_id: str,
        job: int | str | None = None,
        *,
        attempt: int | None = None,
        paths: Sequence[str] | None = None,
        approved: bool = False,
    ) -> AppliedChanges:
        """Merges an isolated job's changes, or a fleet's, into the project. After an undo, it redoes."""
        return await (await self._changes(run_id, job, attempt)).apply(self.catalog(), paths, approved)

    async def undo(
        self,
        run_id: str,
        job: int | str | None = None,
        *,
        attempt: int | None = None,
        paths: Sequence[str] | None = None,
    ) -> AppliedChanges:
        """Takes back what changed while a job ran in place, or the apply of an isolated one."""
        return await (await self._changes(run_id, job, attempt)).undo(self.catalog(), paths)

    async def discard(self, run_id: str, job: int | str | None = None, *, attempt: int | None = None) -> int:
        """Drops the record of those changes, and returns its size. The project stays as it is."""
        return await (await self._changes(run_id, job, attempt)).discard()

    def questions(self, run_id: str, job: int | str | None = None) -> list[JobRecord]:
        run = self.store.run(run_id)
        blocked = self.store.jobs_in(run.key, ["blocked"]) if run.live else []
        return [record for record in blocked if job is None or job in (record.job, record.name)]

    async def answer(
        self,
        run_id: str,
        asker: JobRecord,
        *,
        approved: bool,
        text: str | None = None,
        by: Answerer = "person",
    ) -> None:
        """Answers the question that `asker` had when it was read, and no later one."""
        command = answering(self._caller, asker, approved, text, by)
        await self.engine.owners.send(self.store.run(run_id), command)

    async def _changes(self, run_id: str, job: int | str | None, attempt: int | None) -> RunChanges:
        run = await self._run(run_id)
        if run.liveness() == "dead":
            await sweep_dead_servers()
        return RunChanges(self.store, self.machine, self.via, run, job, attempt)

    async def _run(self, run_id: str) -> RunRecord:
        await self.store.catch_up()
        return self.store.run(run_id)

    def views(self) -> StatusReader:
        return StatusReader(self.store, self.settings_or_defaults().runs.abandon_after, self.via)

    def _check_outside(self, plan: Plan, graph: JobGraph) -> None:
        if len(names := graph.all_outside) > _MOST_OUTSIDE:
            what = f"the jobs follow {len(names)} jobs of other runs, over the limit of {_MOST_OUTSIDE}"
            raise MurError("E-ARG-005", what, "follow one job there that follows the rest")
        for name in names:
            if self.store.outside_job(name)[1].ready and plan.catalog.settings.executor.ray:
                what = f"{quoted(name)} is a service, which a job on Ray may not be able to reach"
                raise MurError("E-RAY-001", what, "start the service in the job that uses it")

    def _needs_caller(self, run: RunRecord, until: Until) -> bool:
        if not run.live or run.standstill:
            return True
        if not run.asked and until == "end":
            return False
        counts = self.store.counts(run.key)
        unseen = run.asked > self._questions_shown.get(run.folder, 0)
        unseen = unseen and ("blocked" in counts or self.store.has_wrong_port(run.key))
        return unseen or (until == "failure" and "failed" in counts)

    async def _cancel_dead(self, run: RunRecord, job: int | None) -> None:
        await sweep_dead_servers()
        store = self.store
        writer = store.writer(run)
        stop = stop_for("cancelled", self.via, run.id, job)
        writer.stop_jobs(stop, None if job is None else [job], at=run.owner.beat_wall)
        await writer.flush()
        if job is None or not store.jobs_in(run.key, UNFINISHED):
            writer.settle_run(Settlement.stopped(stop, run.round or 0) if run.fleet else None)


def _settings_or_defaults(catalog: Catalog) -> Settings:
    """A broken config.yaml refuses new work, but not a look at old work."""
    with suppress(MurError):
        return catalog.settings
    return Settings()


@asynccontextmanager
async def open_supervisor(
    home: Home,
    via: Via,
    capsule_folders: Sequence[Path] = (),
    *,
    attended: bool = False,
    clock: Clock | None = None,
) -> AsyncIterator[Supervisor]:
    """Runs end with this block, as `server_exit`."""
    if home.store.exists():
        # An upgrade can take long. If it fails, each call that needs the store tries again, and says why.
        with suppress(MurError):
            await anyio.to_thread.run_sync(prepare, home)
    host_settings = _settings_or_defaults(Catalog(home)).host
    async with (
        open_machine(home, host_settings, clock or Clock()) as machine,
        anyio.create_task_group() as tasks,
    ):
        engine = Engine(home, machine, tasks)
        try:
            yield Supervisor(engine, via, capsule_folders, attended)
        finally:
            try:
                await engine.leave(_EXIT_GRACE_SECS)
            finally:
                tasks.cancel_scope.cancel()
                await engine.close()
