"""The runs that this process owns: starting them, taking them over, and obeying commands for them."""

import json
import os
import time
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.home import Home
from mur_mcp.config.limits import Limits
from mur_mcp.config.settings import RunSettings
from mur_mcp.errors import MurError
from mur_mcp.host import process_identity
from mur_mcp.runs import upkeep
from mur_mcp.runs.executor import Executor, InProcess
from mur_mcp.runs.ownership.commands import Command
from mur_mcp.runs.ownership.liveness import Owner
from mur_mcp.runs.ownership.notifier import Doorbell
from mur_mcp.runs.planning.plan import Plan
from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.runs.scheduling.budget import Purse
from mur_mcp.runs.scheduling.live_run import LiveRun, Order
from mur_mcp.runs.scheduling.seat import Seat
from mur_mcp.runs.store.reader import UNFINISHED, JobRecord, RunRecord, Store
from mur_mcp.runs.store.writer import Ledger, NewRun, save_owner
from mur_mcp.session.machine import Machine
from mur_mcp.session.records.trace import uuid7_hex
from mur_mcp.session.seam import Answer


class Engine:
    def __init__(self, home: Home, machine: Machine, tasks: TaskGroup) -> None:
        self.home, self.machine, self.tasks = home, machine, tasks
        self.id = os.urandom(6).hex()
        self.bell = Doorbell()
        self.live: dict[int, LiveRun] = {}
        self.leaving = False
        self._settings = RunSettings()
        self._slots = anyio.CapacityLimiter(self._settings.max_concurrent_jobs)
        self._identity = process_identity(os.getpid()) or ""
        self._bell_path: Path | None = None
        self._opening, self._obeying = anyio.Lock(), anyio.Lock()
        self._beat_pause = anyio.CancelScope()
        self._executors: dict[str | None, Executor] = {None: InProcess(machine)}

    @cached_property
    def store(self) -> Store:
        """Opened on first use, so that a faulty store fails each call with its cause, and not the start."""
        return Store(self.home)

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
        plan = Plan(run_id, request, catalog, self.executor(catalog))
        await plan.check(self.machine, jobs, nested=nested)
        return plan

    async def start(
        self, plan: Plan, jobs: Sequence[JobRequest], launcher: Seat | None = None
    ) -> LiveRun | None:
        """Returns None if the run's id is taken."""
        digest = plan.request.digest(jobs)
        new = NewRun(plan.run_id, uuid7_hex(), plan.request, jobs, digest, plan.warnings, plan.billable)
        # Shielded: a stored run that nobody drives would read as alive for ever.
        with anyio.CancelScope(shield=True):
            owner = await self._become_owner(plan)
            key = await self.store.db.write(lambda connection: new.insert(connection, owner))
            if key is None:
                return None
            run = self._adopt(plan, Ledger(self.store.db, key, 0), self.home.runs / new.folder, 0, launcher)
            self._drive(run, [Order(number, *job) for number, job in enumerate(jobs)], None)
        return run

    async def take_over(
        self, record: RunRecord, plan: Plan, jobs: Sequence[JobRecord], message: str | None
    ) -> None:
        with anyio.CancelScope(shield=True):
            owner = await self._become_owner(plan)
            ledger = await Ledger.of(self.store.db, record).claim(owner, plan.request, plan.warnings)
            if ledger is None:
                raise MurError("E-ARG-006", f"run {record.id} has just been resumed by another call")
            run = self._adopt(plan, ledger, record.folder, record.cost_usd or 0, None)
            # What a dead owner left unfinished; those that are to run again are queued below.
            ledger.stop_jobs(run.stop_for("server_exit"), UNFINISHED)
            self._drive(run, self._orders_again(run, jobs, message), message)

    async def obey(self, key: int, command: Command) -> None:
        run = self.live.get(key)
        if run is None or run.closed:
            if command.verb == "cancel":
                return
            raise MurError("E-ARG-006", "the run has just ended", "call again")
        if command.verb == "requeue":
            await self._requeue(run, command)
        elif command.verb == "answer":
            seat = run.seats.get(command.job or 0)
            if not (seat and seat.answer(command.question_id, Answer(command.approved, command.text or ""))):
                raise MurError("E-ARG-006", "that question is no longer open")
        elif command.job is None:
            run.halt(run.stop_for("cancelled"))
        else:
            run.cancel_job(command.job)

    async def leave(self, grace: float) -> None:
        """Settles every run as `server_exit`, then gives their jobs `grace` seconds to end in order."""
        self.leaving = True
        runs = [run for run in self.live.values() if not run.closed]
        for run in runs:
            run.abandon()
        with anyio.move_on_after(grace, shield=True):
            while self.live:
                await next(iter(self.live.values())).ended.wait()
                await anyio.lowlevel.checkpoint()

    async def _become_owner(self, plan: Plan) -> Owner:
        self.store.db.keep_reserve()
        settings = plan.catalog.settings.runs
        if settings != self._settings:
            self._settings, self._slots.total_tokens = settings, settings.max_concurrent_jobs
            self._beat_pause.cancel()
        if self._bell_path is None:
            async with self._opening:
                if self._bell_path is None:
                    self._bell_path = await self.tasks.start(
                        self.bell.serve, self.home, self.id, self._on_call
                    )
                    self.tasks.start_soon(self._beat)
        return self._owner()

    def _owner(self) -> Owner:
        beats = (time.time(), time.monotonic(), self._settings.stale_after)
        return Owner(self.id, os.getpid(), self._identity, str(self._bell_path), *beats)

    async def _beat(self) -> None:
        while True:
            with anyio.CancelScope() as self._beat_pause:
                await anyio.sleep(self._settings.heartbeat_interval_secs)
            if self.live:
                self.store.db.post_function(partial(save_owner, owner=self._owner()))
                self._on_call()

    def _on_call(self) -> None:
        self.tasks.start_soon(self._obey_stored)

    async def _obey_stored(self) -> None:
        db = self.store.db
        async with self._obeying:
            try:
                waiting = "SELECT id, run, command FROM commands WHERE server = ? AND reply IS NULL"
                for number, key, command in db.rows(waiting, self.id):
                    reply = json.dumps(await self._outcome(key, Command.model_validate_json(command)))
                    db.post(
                        "UPDATE commands SET reply = ? WHERE id = ?",
                        [reply, number],
                        partial(self.bell.ring, key),
                    )
                    await db.catch_up()
            except MurError:
                return  # the store is at fault, and the caller's own wait says so

    async def _outcome(self, key: int, command: Command) -> list[str]:
        try:
            await self.obey(key, command)
        except MurError as error:
            return [error.code or "E-ARG-006", error.what, error.remedy]
        return []

    def _adopt(
        self, plan: Plan, ledger: Ledger, folder: Path, spent: float, launcher: Seat | None
    ) -> LiveRun:
        from mur_mcp.runs.fleet.nested import run_nested

        purse = Purse(None, spent, launcher.purse) if launcher else Purse(plan.run_cost, spent, None)
        ring = partial(self.bell.ring, ledger.key)
        run = LiveRun(
            plan,
            ledger,
            folder,
            purse,
            self.machine.clock,
            self._slots,
            ring,
            partial(run_nested, self),
            launcher,
        )
        self.live[ledger.key] = run
        if plan.billable:
            ledger.set_run(cost_cap=purse.bound and purse.bound.value)
        return run

    def _drive(self, run: LiveRun, orders: Sequence[Order], message: str | None) -> None:
        async def drive() -> None:
            if run.plan.fleet:
                from mur_mcp.runs.fleet.loop import FleetLoop

                await run.drive(lambda: FleetLoop(run, self.store, self.machine, orders, message).run())
            else:
                await run.drive(run.until_idle)
            await run.ended.wait()
            if self.live.get(run.ledger.key) is run:
                del self.live[run.ledger.key]

        if not run.plan.fleet:
            run.queue.update((order.number, order) for order in orders)
        if self.leaving:
            run.abandon()
        self.tasks.start_soon(drive)

    def _orders_again(self, run: LiveRun, jobs: Sequence[JobRecord], message: str | None) -> list[Order]:
        if not run.plan.fleet:
            run.ledger.requeue([job.job for job in jobs])
        bases = {job: tree.base for job, tree in upkeep.worktrees(self.store, run.ledger.key)}
        return [Order.again(job, message, bases.get(job.job)) for job in jobs]

    async def _requeue(self, run: LiveRun, command: Command) -> None:
        """Runs ended jobs of a batch again while the rest of it is still going."""
        everything = self.store.jobs(run.ledger.key)
        plan = await self.plan(run.id, run.plan.request.with_limits(command.limits), requests_of(everything))
        await self.store.db.catch_up()
        if run.closed or run.stop:
            raise MurError("E-ARG-006", "the run has just ended", "call again")
        jobs = self.store.jobs(run.ledger.key, "AND job = ?", command.job)
        if command.job is None:
            jobs = self.store.interrupted(run.ledger.key)
        idle = [job for job in jobs if job.job not in run.seats and job.job not in run.queue]
        run.plan, run.purse.bound = plan, plan.run_cost
        if command.limits != Limits():
            run.ledger.set_run(request=plan.request.model_dump_json())
        for order in self._orders_again(run, idle, command.text):
            run.submit(order)


def requests_of(jobs: Sequence[JobRecord]) -> list[JobRequest]:
    return [JobRequest(job.agent, job.task, job.cwd) for job in jobs]
