"""The runs that this process owns: starting them, taking them over, and obeying commands for them."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.home import Home
from mur_mcp.config.limits import Limits
from mur_mcp.errors import MurError
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import Answer
from mur_mcp.records.folder import uuid7_hex
from mur_mcp.runs.ownership.owners import Command, Owners
from mur_mcp.runs.planning.planner import (
    Executor,
    InProcess,
    Plan,
    Planner,
    call_scope,
    global_limits,
    storable_environment,
    with_environment,
)
from mur_mcp.runs.request import Caller, JobGraph, JobRequest, RunRequest, require_attempt
from mur_mcp.runs.scheduling.attempt import Budget, Rerun, RunningJob, RunReporter, stop_for
from mur_mcp.runs.scheduling.batch import Batch, jobs_to_rerun
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.scheduling.state_machine import Held
from mur_mcp.runs.store import JobRecord, Owner, RunRecord, RunWriter, Store
from mur_mcp.workspace.workspace import prepare

_HANDLE_SECS = 0.7


class Engine:
    """The runs that this process owns. It gives each a driver, and shares the server's slots among them."""

    def __init__(self, home: Home, machine: Machine, tasks: TaskGroup) -> None:
        self.home, self.machine, self.tasks = home, machine, tasks
        self._owned: dict[int, RunDriver] = {}
        self._leaving = False
        self._slots = anyio.CapacityLimiter(1)
        self._executors: dict[str | None, Executor] = {None: InProcess(machine)}
        # The last is in use. The others are of stores that have been deleted.
        self._opened: list[Owners] = []

    @property
    def owners(self) -> Owners:
        """The store is opened on first use, so that a faulty one fails each call, and not the start."""
        if not self._opened or self._opened[-1].store.was_removed():
            self._opened.append(
                Owners(Store(self.home, self.tasks), self._obey, self._held, self._keep_recorded_runs)
            )
        return self._opened[-1]

    @property
    def store(self) -> Store:
        return self.owners.store

    @property
    def busy(self) -> bool:
        return bool(self._owned)

    def executor(self, catalog: Catalog) -> Executor:
        address = catalog.settings.executor.ray
        if address not in self._executors:
            from mur_mcp.runs.cluster.executor import RayExecutor

            assert address
            self._executors[address] = RayExecutor(address, catalog.settings.runs, self.machine, self.tasks)
        return self._executors[address]

    async def plan(
        self, run_id: str, request: RunRequest, jobs: Sequence[JobRequest], nested: bool = False
    ) -> Plan:
        catalog = Catalog(self.store.home, [Path(folder) for folder in request.capsule_folders])
        self.machine.reconfigure(catalog.settings.host)
        planner = Planner(run_id, request, catalog, self.machine)
        return await planner.plan(self.executor(catalog), jobs, nested=nested)

    async def plan_resume(
        self,
        run: RunRecord,
        caller: Caller,
        limits: Limits,
        jobs: Sequence[JobRecord],
        own_environment: bool = False,
    ) -> Plan:
        """Checks the run's request as `caller`'s own call."""
        if limits.cost_usd is not None and limits.cost_usd <= (spent := run.cost_usd or 0):
            what = f"cost_usd {limits.cost_usd:g} is not above the {spent:.4g} that run {run.id} has spent"
            raise MurError("E-ARG-001", what, "it caps the whole run, so pass a higher one")
        allowed = Catalog(self.home).settings.parallel_jobs.allow_yes
        request = self.store.request(run).resumed_by(caller, limits, models_may_approve=allowed)
        plan = await self.plan(run.id, request, [job.request for job in jobs])
        return with_environment(plan, self.store.environment(run)) if own_environment else plan

    async def start(
        self, plan: Plan, graph: JobGraph, launcher: RunningJob | None = None
    ) -> RunDriver | None:
        """Returns None if the run's id is taken."""
        folder, roster = uuid7_hex(), self.store.roster
        # Shielded: a stored run that nobody drives would read as alive for ever.
        with anyio.CancelScope(shield=True):
            writer = await roster.add(plan.run_id, folder, plan.request, graph.jobs, await self._owner(plan))
        return self._drive(plan, graph, writer, self.home.runs / folder, launcher) if writer else None

    async def take_over(self, run: RunRecord, plan: Plan, again: Rerun) -> Plan:
        graph = JobGraph([] if run.fleet else [job.request for job in self.store.jobs(run.key)])
        with anyio.CancelScope(shield=True):
            writer = await self.store.roster.claim(run, await self._owner(plan))
        if not writer:
            raise MurError("E-ARG-006", f"run {run.id} has just been resumed by another call")
        writer.set_run(request=plan.request.model_dump_json())
        # What a dead owner left unfinished. Those that are to run again are queued next.
        writer.stop_jobs(stop_for("server_exit", plan.request.via, run.id), at=run.owner.beat_wall)
        driver = self._drive(plan, graph, writer, run.folder, None, run.cost_usd or 0, again)
        # The others go on from the snapshot that they had.
        new = [job.request for job in again.jobs if job.attempt == 1 and not job.started]
        return plan if run.fleet else await self.prepare(driver, plan, new)

    async def prepare(self, driver: RunDriver, plan: Plan, jobs: Sequence[JobRequest]) -> Plan:
        """Takes the snapshots that the jobs start from, now and not when their turn comes.

        Returns the plan with the warnings that this gave before the handle was due.
        """
        warnings, over, reporter = list[str](), anyio.Event(), driver.reporter
        wanted = {job.cwd: [job.agent] for job in reversed(jobs) if job.cwd}
        wanted = {plan.request.cwd: [*plan.capsules]} if plan.fleet and plan.request.cwd else wanted
        if not wanted or plan.catalog.settings.executor.ray:
            return plan

        async def take_snapshots() -> None:
            # What goes wrong here goes wrong again for the job, which reports it.
            with driver.preparing, suppress(MurError, OSError):
                for cwd, agents in reversed(wanted.items()):
                    place = reporter.place(plan, cwd, None if plan.fleet else 0)
                    for text in await prepare(self.machine, place, reporter.folder, plan.denied(*agents)):
                        warnings.append(text)
                        reporter.warn(text)
            over.set()

        self.tasks.start_soon(take_snapshots)
        with anyio.move_on_after(_HANDLE_SECS - (time.time_ns() - plan.called_ns) / 1e9):
            await over.wait()
        return replace(plan, warnings=[*warnings, *plan.warnings])

    async def leave(self, grace: float) -> None:
        """Settles every run as `server_exit`, then gives their jobs `grace` seconds to end in order."""
        self._leaving = True
        self.machine.host.hurry()
        drivers = list(self._owned.values())
        for driver in drivers:
            if not driver.closed:
                driver.abandon()
        with anyio.move_on_after(grace, shield=True):
            for driver in drivers:
                await driver.ended.wait()

    async def close(self) -> None:
        for owners in self._opened:
            with anyio.move_on_after(0.1, shield=True):
                await owners.store.catch_up()
            owners.store.close()

    def _keep_recorded_runs(self) -> bool:
        """Cancels each run whose store was deleted, as nobody could see or stop it. True if any are left."""
        for key, driver in list(self._owned.items()):
            if driver.reporter.writer.is_lost():
                driver.halt(driver.reporter.stop_for("cancelled"))
                del self._owned[key]
        return self.busy

    async def _owner(self, plan: Plan) -> Owner:
        self._keep_recorded_runs()
        settings = plan.catalog.settings
        here = settings.runs.max_concurrent_jobs if settings.executor.ray else self.machine.host.most_jobs()
        self._slots.total_tokens = min(settings.runs.max_concurrent_jobs, here)
        return await self.owners.this_one(settings.runs, self.tasks)

    def _drive(
        self,
        plan: Plan,
        graph: JobGraph,
        writer: RunWriter,
        folder: Path,
        launcher: RunningJob | None,
        spent: float = 0,
        again: Rerun | None = None,
    ) -> RunDriver:
        key = writer.key
        budget = Budget(None, spent, launcher.budget) if launcher else Budget(plan.run_cost, spent, None)
        writer.set_run(warnings=json.dumps(plan.warnings))
        if plan.environ is None:
            writer.set_run(environment=storable_environment(tuple(os.environ.items())))
        if plan.billable:
            writer.set_cap(budget.bound.value if budget.bound else None)
        reporter = RunReporter(plan, folder, writer, self.machine.clock, partial(self.owners.notify, key))
        driver = RunDriver(plan, reporter, budget, self._slots, self._run_nested, launcher)
        if plan.fleet:
            from mur_mcp.runs.fleet.loop import FleetLoop

            driver.workload = FleetLoop(driver, plan, self.store, self.machine, again or Rerun((), None))
        else:
            driver.workload = Batch(driver, plan, graph, self.owners, again)

        async def drive() -> None:
            await driver.drive()
            await driver.ended.wait()
            if self._owned.get(key) is driver:
                del self._owned[key]

        self._owned[key] = driver
        if self._leaving:
            driver.abandon()
        self.tasks.start_soon(drive)
        return driver

    async def _run_nested(self, launcher: RunningJob, fleet: str, goal: str | None, cwd: Path) -> str:
        from mur_mcp.runs.fleet import nested

        plan = await self.plan(*nested.child_call(self.machine, launcher, fleet, goal, cwd), (), nested=True)
        child = await self.start(replace(plan, environ=launcher.spec.environ), JobGraph(()), launcher)
        assert child
        await nested.wait_for(child, launcher, lambda: self._leaving)
        return nested.report(self.store.run(plan.run_id), launcher)

    def _open_run(self, key: int) -> RunDriver:
        if key not in self._owned or self._owned[key].closed:
            raise MurError("E-ARG-006", "the run has just ended", "call again")
        return self._owned[key]

    @contextmanager
    def _held(self, key: int, service: int) -> Iterator[None]:
        driver = self._owned.get(key)
        if not driver or driver.closed or service not in driver.names:
            yield
            return
        driver.handle(Held(service, 1))
        try:
            yield
        finally:
            driver.handle(Held(service, -1))

    async def _obey(self, key: int, command: Command) -> str | None:
        if command.verb == "cancel" and (key not in self._owned or self._owned[key].closed):
            return None
        driver = self._open_run(key)
        job = driver.running.get(command.job or 0)
        require_attempt(command.job, command.attempt, driver.attempt_of(command.job or 0))
        match command.verb:
            case "cancel" if command.job is not None:
                driver.cancel_job(command.job)
            case "cancel":
                driver.halt(driver.reporter.stop_for("cancelled"))
            case "answer":
                answer = Answer(command.approved, command.text or "", command.by)
                if not (job and job.answer(command.question_id, answer)):
                    raise MurError("E-ARG-006", "that question is no longer open")
            case "type" if job and job.spec.terminal and not (job.settlement or job.hung_up or job.question):
                return await job.type(command.text or "", command.wait)
            case "type" if not job and driver.attempt_of(command.job or 0):
                what = f"job {command.job} has not started, so it cannot read a line yet"
                raise MurError("E-ARG-006", what, "wait for its prompt with mur_job_output and wait_seconds")
            case "type":
                raise MurError("E-ARG-006", f"job {command.job} has no terminal open", "nothing was typed")
            case "extend":
                call = call_scope(command.caller.via, driver.reporter.run_id, command.limits)
                driver.workload.extend(global_limits(Catalog(self.home), call).deadline, command.job)
            case "restart":
                await self._restart(key, command, job)
            case "requeue":
                await self._requeue(key, command)
        return None

    async def _plan_for(self, key: int, command: Command, jobs: Sequence[JobRecord]) -> Plan:
        driver = self._open_run(key)
        run = self.store.run(driver.reporter.run_id)
        plan = await self.plan_resume(run, command.caller, command.limits, jobs)
        return replace(plan, environ=driver.plan.environ)

    async def _restart(self, key: int, command: Command, job: RunningJob | None) -> None:
        plan = await self._plan_for(key, command, self.store.jobs_numbered(key, [command.job or 0]))
        driver = self._open_run(key)
        if not job or job.stop or driver.running.get(job.number) is not job:
            raise MurError("E-ARG-006", f"job {command.job} has just ended", "call again")
        driver.restart(job, plan)

    async def _requeue(self, key: int, command: Command) -> None:
        """Runs ended jobs of a batch again, on the sender's authority, while the rest of it goes on."""
        store = self.store
        run = store.run(self._open_run(key).reporter.run_id)
        select = partial(jobs_to_rerun, named=command.job, failed=command.failed, live=True)
        await store.catch_up()
        plan = await self._plan_for(key, command, select(store.jobs(key)))
        await store.catch_up()
        driver = self._open_run(key)
        if driver.halted or not isinstance(batch := driver.workload, Batch):
            raise MurError("E-ARG-006", "the run has just ended", "call again")
        jobs = store.jobs(key)
        require_attempt(command.job, command.attempt, jobs[command.job or 0].attempt)
        # The plan took a moment, in which other jobs may have ended.
        again = [job for job in select(jobs) if driver.has_ended(job.job) and plan.covers(job.request)]
        if command.limits.cost_usd:
            driver.budget.bound = plan.run_cost
            driver.reporter.writer.set_run(cost_cap=plan.run_cost.value)
        if command.limits != Limits():
            driver.reporter.writer.set_run(
                request=store.request(run).with_limits(command.limits).model_dump_json()
            )
        batch.rerun(plan, Rerun(again, command.text))
