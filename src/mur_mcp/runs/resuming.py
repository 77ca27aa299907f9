"""What a resume means for a run: an answer, a typed line, more time, or jobs that run again."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.limits import Limits
from mur_mcp.errors import MurError
from mur_mcp.runs import upkeep
from mur_mcp.runs.engine import Engine
from mur_mcp.runs.ownership.owners import Answerer, Command, answering
from mur_mcp.runs.planning.planner import Plan, require_yes
from mur_mcp.runs.replies.status import continued, dispatched
from mur_mcp.runs.replies.types import Handle
from mur_mcp.runs.request import Caller, require_attempt, resume_call
from mur_mcp.runs.scheduling.attempt import Rerun
from mur_mcp.runs.scheduling.batch import jobs_to_rerun
from mur_mcp.runs.store import UNFINISHED, JobRecord, RunRecord
from mur_mcp.sandbox.cgroups.delegation import sweep_dead_servers

# A terminal drops what does not fit in one line of its buffer, which is smallest on macOS.
_TYPED_BYTES = 1000
_STOP_SECS = 10


@dataclass(frozen=True)
class Resumption:
    """One call to resume a run."""

    engine: Engine
    caller: Caller
    run: RunRecord
    job: JobRecord | None
    message: str | None
    limits: Limits
    failed: bool = False
    restart: bool = False
    # The attempt at `job` that the caller was shown.
    attempt: int | None = None
    # For how long to wait for a terminal's answer.
    wait: float = 0
    # Whether to run under the environment that the run had, and not this server's.
    own_environment: bool = False

    async def carry_out(self) -> Handle:
        if self.failed and self.job:
            raise MurError("E-ARG-001", "`failed` and `job` both choose jobs", "pass one of them")
        if self.restart and not (self.job and self.job.ready and self.message is None):
            raise MurError(
                "E-ARG-001", "`restart` is for a service", "pass a job that has `ready`, and no message"
            )
        if self.job:
            require_attempt(self.job.job, self.attempt, self.job.attempt)
        if not self.run.live:
            return await self._take_over()
        if self.restart and self.job and self.job.state in UNFINISHED:
            return await self._restart(self.job)
        return await self._go_on()

    def check_rerun(self) -> None:
        """Raises unless there is something that a resume would run again, and nothing is known against it."""
        store, run, job = self.engine.store, self.run, self.job
        if run.fleet and not run.live:
            self._of_fleet(or_again=True)
        elif run.fleet or (run.live and job and job.state in UNFINISHED):
            raise self._still_running()
        # With no order among them, no job holds another back.
        elif not job or store.has_order(run.key):
            again = self._chosen(store.jobs(run.key)) if run.live else self._of_batch()
            if run.live and not again:
                raise self._still_running()
        if (cwd := job.cwd if job else store.request(run).cwd) and not Path(cwd).expanduser().is_dir():
            raise MurError("E-ARG-004", f"cwd {cwd} no longer exists", "put the folder back")

    async def _go_on(self) -> Handle:
        job, store = self.job, self.engine.store
        again = [] if self.run.fleet else self._chosen(store.jobs(self.run.key))
        askers = [each for each in store.jobs_in(self.run.key, ["blocked"]) if not job or job.job == each.job]
        only_extends = self.limits.deadline and self.message is None
        notes, answer = [], None
        types = job and job.terminal and self.message is not None
        if (
            askers
            and not (only_extends or self.failed or (types and self.attempt))
            and (self.message or job or not again)
        ):
            await self._answer(askers)
            notes.append("the job has its answer and is going on")
        elif job and types and job.state in UNFINISHED:
            answer = await self._type(job)
            notes.append("the line was typed" + "; wait_seconds returns the answer" * (not self.wait))
        elif again:
            return await self._requeue(again)
        elif not only_extends or self.failed:
            raise self._still_running()
        if self.limits.deadline:
            await self._extend()
            notes.append("what is unfinished has at least that deadline from now")
        handle = continued(self.run, self.caller.via, "; ".join(notes))
        return cast(Handle, {**handle, "answer": answer}) if self.wait and answer is not None else handle

    async def _restart(self, service: JobRecord) -> Handle:
        if not service.started:
            raise MurError("E-ARG-006", f"{service.label} has not started yet", "wait for it")
        plan, store = await self._plan([service]), self.engine.store
        await self._send("restart")

        def has_stopped(run: RunRecord) -> bool:
            job = store.job(run, service.job)
            return not run.live or job.attempt > service.attempt or job.state not in UNFINISHED

        # A status that follows must not show the old attempt as ready.
        await self.engine.owners.wait_until(
            self.run, plan.catalog.settings.runs.stop_grace + _STOP_SECS, has_stopped
        )
        return self._handle(plan, [service])

    def _chosen(self, jobs: list[JobRecord]) -> list[JobRecord]:
        named = self.job.job if self.job else None
        return jobs_to_rerun(jobs, named, failed=self.failed, live=self.run.live)

    async def _send(self, verb: str) -> str | None:
        call = {"caller": self.caller, "limits": self.limits, "text": self.message, "failed": self.failed}
        about = {
            "job": self.job and self.job.job,
            "attempt": self.attempt,
            "wait": self.wait * (verb == "type"),
        }
        command = Command.model_validate({"verb": verb} | about | call)
        return await self.engine.owners.send(self.run, command)

    async def _plan(self, again: list[JobRecord]) -> Plan:
        # A live run's jobs start in its owner, which has its environment.
        own = self.own_environment and not self.run.live
        plan = await self.engine.plan_resume(self.run, self.caller, self.limits, again, own)
        heard = self.run.fleet or any(plan.capsules[job.agent].kind == "agent" for job in again)
        if self.message is not None and not heard:
            what = f"{self.job.label if self.job else 'the job'} has ended, so it cannot read a message"
            raise MurError("E-ARG-006", what, "nothing was run; to run it again, leave the message out")
        return plan

    async def _take_over(self) -> Handle:
        engine, run = self.engine, self.run
        again = self._of_fleet() if run.fleet else self._of_batch()
        plan = await self._plan(again)
        await sweep_dead_servers()
        await upkeep.save_left_work(engine.store, engine.machine, run)
        plan = await engine.take_over(run, plan, Rerun(again, self.message))
        await engine.store.catch_up()
        return self._handle(plan, again)

    def _handle(self, plan: Plan, again: list[JobRecord]) -> Handle:
        total = sum(self.engine.store.counts(self.run.key).values())
        return dispatched(plan, [job.request for job in again], resumed_of=total)

    def _of_batch(self) -> list[JobRecord]:
        again = self._chosen(self.engine.store.jobs(self.run.key))
        if again or self.run.state == "running":
            return again
        has_failures = self.run.state == "failed"
        raise self._nothing_to_do("name a job to run it again" + ", or pass failed=true" * has_failures)

    def _of_fleet(self, *, or_again: bool = False) -> list[JobRecord]:
        """A fleet itself runs again whatever its round still lacks."""
        if launcher := self.engine.store.request(self.run).launched_by:
            what = f"an agent started run {self.run.id}, in its own folder and on its budget"
            raise MurError("E-ARG-006", what, f"resume that agent: {resume_call(self.caller.via, launcher)}")
        if self.run.state == "done" and not (self.job or self.message or or_again):
            raise self._nothing_to_do("pass a message to send it round again")
        return [self.job] if self.job else []

    def _nothing_to_do(self, remedy: str) -> MurError:
        kind = "failed" if self.failed else "stopped or dead"
        return MurError(
            "E-ARG-006", f"run {self.run.id} is {self.run.state}, with no {kind} job to resume", remedy
        )

    def _still_running(self) -> MurError:
        what = f"run {self.run.id} is still running{', and no job of it can be rerun' * self.failed}"
        remedy = "wait for it, cancel it first, or pass a deadline to extend it"
        addressed = self.job if self.message is not None else None
        if addressed and addressed.state == "running" and not addressed.terminal:
            remedy = "a line can be typed only into a job that was started with terminal: true"
        return MurError("E-ARG-006", what, remedy)

    async def _requeue(self, again: list[JobRecord]) -> Handle:
        # The owner checks it too, but only this check can refuse in the caller's own words.
        plan = await self._plan(again)
        await self._send("requeue")
        if self.limits.deadline and not self.job:
            await self._extend()
        return self._handle(plan, again)

    async def _extend(self) -> None:
        if self.job and self.job.state not in UNFINISHED:
            raise self._still_running()
        jobs = [self.job] if self.job else self.engine.store.jobs_in(self.run.key, UNFINISHED)
        await self.engine.plan_resume(self.run, self.caller, self.limits, jobs)
        await self._send("extend")

    async def _type(self, job: JobRecord) -> str | None:
        if any(len(line.encode()) > _TYPED_BYTES for line in (self.message or "").split("\n")):
            what = f"a terminal takes lines of at most {_TYPED_BYTES} bytes"
            raise MurError("E-ARG-005", what, "put the text in a file, and name that")
        # Typing is running a command, so the caller must have been able to start this job.
        await self.engine.plan_resume(self.run, self.caller, Limits(), [job])
        if job.auto_approve and self.caller.via == "mcp":
            require_yes(Catalog(self.engine.home))
        return await self._send("type")

    async def _answer(self, askers: list[JobRecord]) -> None:
        asker, message = askers[0], self.message
        if len(askers) > 1:
            numbers = ", ".join(str(each.job) for each in askers[:20])
            raise MurError(
                "E-ARG-001", f"{len(askers)} jobs are waiting for an answer", f"name one as job: {numbers}"
            )
        approved = True
        if asker.question_kind == "approval":
            if self.caller.via == "mcp":
                require_yes(Catalog(self.engine.home))
            verdict = (message or "").strip().lower().rstrip(".")
            if verdict not in ("approve", "approved", "yes", "deny", "no"):
                raise MurError(
                    "E-ARG-001", f"job {asker.job} waits for approval", "pass message 'approve' or 'deny'"
                )
            approved, message = verdict not in ("deny", "no"), None
        elif message is None:
            raise MurError("E-ARG-001", f"job {asker.job} waits for an answer", "pass it as message")
        by: Answerer = "caller" if self.caller.via == "mcp" else "person"
        await self.engine.owners.send(self.run, answering(self.caller, asker, approved, message, by))
