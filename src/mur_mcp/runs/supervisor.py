"""What the MCP tools and the command line can do with runs, whichever process owns them."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.home import Home
from mur_mcp.config.limits import Limits
from mur_mcp.config.settings import Settings
from mur_mcp.errors import MurError
from mur_mcp.host import sweep_dead_servers
from mur_mcp.runs import upkeep
from mur_mcp.runs.ownership import owners
from mur_mcp.runs.ownership.commands import Command
from mur_mcp.runs.planning import access
from mur_mcp.runs.planning.scopes import resume_call
from mur_mcp.runs.replies import handles
from mur_mcp.runs.replies.status import StatusReader, is_blocked
from mur_mcp.runs.request import JobRequest, RunRequest, Via, check_jobs, check_run_id, check_text
from mur_mcp.runs.scheduling.engine import Engine, requests_of
from mur_mcp.runs.store.reader import UNFINISHED, JobRecord, RunRecord, Store
from mur_mcp.runs.store.writer import Ledger
from mur_mcp.session.clock import Clock
from mur_mcp.session.machine import open_machine
from mur_mcp.session.settlement import Settlement, Stop

Reply = dict[str, Any]

_CANCEL_SECS = 15
_EXIT_GRACE_SECS = 0.15


class Supervisor:
    def __init__(self, engine: Engine, via: Via, capsule_folders: Sequence[Path], attended: bool) -> None:
        self.engine, self.via, self._attended = engine, via, attended
        self._folders = tuple(folder.resolve() for folder in capsule_folders)
        # For each run, how many of its questions this caller has been shown.
        self._questions_shown: dict[int, int] = {}

    @property
    def store(self) -> Store:
        return self.engine.store

    def catalog(self) -> Catalog:
        return Catalog(self.engine.home, self._folders)

    def settings_or_defaults(self) -> Settings:
        return _settings_or_defaults(self.catalog())

    def request(self, **call: Any) -> RunRequest:
        return RunRequest(
            via=self.via, attended=self._attended, capsule_folders=tuple(map(str, self._folders)), **call
        )

    async def dispatch(
        self, request: RunRequest, jobs: Sequence[JobRequest] = (), run_id: str | None = None
    ) -> Reply:
        if request.fleet is None:
            check_jobs(jobs)
        elif request.goal is not None:
            check_text(request.goal, "goal")
        if run_id is None:
            run_id = f"{'fleet' if request.fleet else 'run'}-{os.urandom(5).hex()}"
        else:
            check_run_id(run_id)
        if not self.store.find(run_id):
            plan = await self.engine.plan(run_id, request, jobs)
            if await self.engine.start(plan, jobs):
                return handles.dispatched(plan, jobs)
        return handles.existing(self.store.run(run_id), request, jobs)

    async def status(
        self,
        run_id: str,
        wait: float = 0,
        cursor: str | None = None,
        on_change: owners.OnChange | None = None,
    ) -> Reply:
        await self.store.db.catch_up()
        run = self.store.run(run_id)
        if wait:
            run = await owners.wait_until(self.engine, run, wait, self._needs_caller, on_change)
        if not run.live:
            await upkeep.rescue_worktrees(self.store, self.engine.machine, run)
        with self.store.db.snapshot():
            run = self.store.run(run_id)
            if run.asked:
                self._questions_shown[run.key] = run.asked
            return self._reader().status(run, cursor)

    async def recent(self, cursor: str | None = None) -> Reply:
        await self.store.db.catch_up()
        return self._reader().recent(cursor)

    async def cancel(self, run_id: str, job: int | None = None) -> Reply:
        await self.store.db.catch_up()
        run = self.store.run(run_id)
        if job is not None:
            self.store.job(run, job)

        def ended(run: RunRecord) -> bool:
            return not run.live or (job is not None and self.store.job(run, job).state not in UNFINISHED)

        if run.live:
            await owners.send(self.engine, run, Command(verb="cancel", job=job))
            run = await owners.wait_until(self.engine, run, _CANCEL_SECS, ended)
        if run.liveness() == "dead":
            await self._cancel_dead(run, job)
        elif not ended(run):
            raise MurError(
                "E-ARG-006", f"run {run.id} was told to stop, and has not ended after {_CANCEL_SECS}s"
            )
        return await self.status(run_id)

    async def resume(self, run_id: str, job: int | None, message: str | None, limits: Limits) -> Reply:
        if message is not None:
            check_text(message, "message")
        await self.store.db.catch_up()
        run = self.store.run(run_id)
        named = [] if job is None else [self.store.job(run, job)]
        if run.live:
            return await self._resume_live(run, named, message, limits)
        jobs = named or self._resumable(run, message)
        plan = await self.engine.plan(run.id, self._resumed_request(run, limits), requests_of(jobs))
        await sweep_dead_servers()
        await upkeep.rescue_worktrees(self.store, self.engine.machine, run)
        await self.engine.take_over(run, plan, named if run.fleet else jobs, message)
        await self.store.db.catch_up()
        return handles.dispatched(plan, requests_of(jobs), resumed=True)

    def questions(self, run_id: str, job: int | None = None) -> list[JobRecord]:
        run = self.store.run(run_id)
        blocked = self.store.jobs_in(run.key, ["blocked"]) if run.live else []
        return [record for record in blocked if job in (None, record.job)]

    async def answer(self, run_id: str, asker: JobRecord, *, approved: bool, text: str | None = None) -> None:
        """Answers the question that `asker` had when it was read, and no later one."""
        command = Command(
            verb="answer", job=asker.job, question_id=asker.question_id or "", approved=approved, text=text
        )
        await owners.send(self.engine, self.store.run(run_id), command)

    def _reader(self) -> StatusReader:
        return StatusReader(self.store, self.settings_or_defaults().runs.abandon_after, self.via)

    def _needs_caller(self, run: RunRecord) -> bool:
        if not run.live:
            return True
        if not run.asked:
            return False
        counts = self.store.counts(run.key)
        unseen = run.asked > self._questions_shown.get(run.key, 0)
        return is_blocked(run, counts) or (unseen and "blocked" in counts)

    async def _cancel_dead(self, run: RunRecord, job: int | None) -> None:
        await sweep_dead_servers()
        ledger = Ledger.of(self.store.db, run)
        stop = Stop("cancelled", f"resume it: {resume_call(self.via, run.id, job)}")
        ledger.stop_jobs(stop, UNFINISHED, job)
        await self.store.db.flush()
        if job is None or not self.store.jobs_in(run.key, UNFINISHED):
            ledger.settle_run(Settlement.stopped(stop, run.round or 0) if run.fleet else None)

    def _resumable(self, run: RunRecord, message: str | None) -> list[JobRecord]:
        jobs = self.store.interrupted(run.key, UNFINISHED)
        if message and not jobs and len(only := self.store.jobs(run.key, "LIMIT 2")) == 1:
            return only
        if jobs or run.state == "running" or (run.fleet and (run.state != "done" or message)):
            return jobs
        remedy = "pass a message to send it round again" if run.fleet else "name a job to run it again"
        raise MurError(
            "E-ARG-006", f"run {run.id} is {run.state}, with no stopped or dead job to resume", remedy
        )

    def _resumed_request(self, run: RunRecord, limits: Limits) -> RunRequest:
        request = self.store.request(run).with_limits(limits)
        # A person's --yes does not pass to a model that resumes the run.
        yes = request.yes and (self.via == "cli" or self.catalog().settings.parallel_jobs.allow_yes)
        folders = tuple(dict.fromkeys((*request.capsule_folders, *map(str, self._folders))))
        changes = {"via": self.via, "attended": self._attended, "yes": yes, "capsule_folders": folders}
        return request.model_copy(update=changes)

    async def _resume_live(
        self, run: RunRecord, named: list[JobRecord], message: str | None, limits: Limits
    ) -> Reply:
        askers = self.questions(run.id, named[0].job if named else None)
        if askers and (message or named or not self.store.interrupted(run.key)):
            await self._answer_by_resume(run, askers, message)
            return handles.answered(run, self.via)
        jobs = [job for job in named or self.store.interrupted(run.key) if job.state not in UNFINISHED]
        if run.fleet or not jobs:
            raise MurError("E-ARG-006", f"run {run.id} is still running", "wait for it, or cancel it first")
        # Checked as this caller's own call; the owner then acts on its word.
        plan = await self.engine.plan(run.id, self._resumed_request(run, limits), requests_of(jobs))
        await owners.send(
            self.engine,
            run,
            Command(verb="requeue", job=named[0].job if named else None, text=message, limits=limits),
        )
        return handles.dispatched(plan, requests_of(jobs), resumed=True)

    async def _answer_by_resume(self, run: RunRecord, askers: list[JobRecord], message: str | None) -> None:
        if len(askers) > 1:
            numbers = ", ".join(str(asker.job) for asker in askers[:20])
            raise MurError(
                "E-ARG-001", f"{len(askers)} jobs are waiting for an answer", f"name one as job: {numbers}"
            )
        if askers[0].question_kind == "input":
            if message is None:
                raise MurError("E-ARG-001", f"job {askers[0].job} waits for an answer", "pass it as message")
            return await self.answer(run.id, askers[0], approved=True, text=message)
        if self.via == "mcp":
            access.require_yes(self.catalog())
        verdict = (message or "").strip().lower().rstrip(".")
        if verdict not in ("approve", "approved", "yes", "deny", "no"):
            raise MurError(
                "E-ARG-001", f"job {askers[0].job} waits for approval", "pass message 'approve' or 'deny'"
            )
        return await self.answer(run.id, askers[0], approved=verdict not in ("deny", "no"))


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
    host_settings = _settings_or_defaults(Catalog(home)).host
    async with (
        open_machine(home, host_settings, clock or Clock()) as machine,
        anyio.create_task_group() as tasks,
    ):
        engine = Engine(home, machine, tasks)
        try:
            yield Supervisor(engine, via, capsule_folders, attended)
        finally:
            await engine.leave(_EXIT_GRACE_SECS)
            tasks.cancel_scope.cancel()
            if "store" in vars(engine):
                with anyio.move_on_after(0.1, shield=True):
                    await engine.store.db.catch_up()
                engine.store.db.close()
