"""What a resume means for a run: an answer, a typed line, more time, or jobs that run again."""

from dataclasses import dataclass

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.limits import Limits
from mur_mcp.errors import MurError
from mur_mcp.runs import upkeep
from mur_mcp.runs.engine import Engine
from mur_mcp.runs.ownership.owners import Answerer, Command, answering
from mur_mcp.runs.planning.planner import Plan, require_yes
from mur_mcp.runs.replies.status import continued, dispatched
from mur_mcp.runs.replies.types import Handle
from mur_mcp.runs.request import Caller
from mur_mcp.runs.scheduling.attempt import Rerun
from mur_mcp.runs.scheduling.batch import jobs_to_rerun
from mur_mcp.runs.store import UNFINISHED, JobRecord, RunRecord
from mur_mcp.sandbox.cgroups.delegation import sweep_dead_servers

# A terminal drops what does not fit in one line of its buffer, which is smallest on macOS.
_TYPED_BYTES = 1000


@dataclass(frozen=True)
class Resumption:
    """One call to resume a run."""

    engine: Engine
    caller: Caller
    run: RunRecord
    job: JobRecord | None
    message: str | None
    limits: Limits
    failed: bool

    async def carry_out(self) -> Handle:
        if self.failed and self.job:
            raise MurError("E-ARG-001", "`failed` and `job` both choose jobs", "pass one of them")
        if not self.run.live:
            return await self._take_over()
        job, store = self.job, self.engine.store
        again = [] if self.run.fleet else self._chosen(store.jobs(self.run.key))
        askers = [each for each in store.jobs_in(self.run.key, ["blocked"]) if not job or job.job == each.job]
        only_extends = self.limits.deadline and self.message is None
        notes = []
        if askers and not (only_extends or self.failed) and (self.message or job or not again):
            await self._answer(askers)
            notes.append("the job has its answer and is going on")
        elif job and job.terminal and job.state == "running" and self.message is not None:
            await self._type(job)
            notes.append("the line was typed; mur_job_output with wait_seconds reads what follows")
        elif again:
            return await self._requeue(again)
        elif not only_extends or self.failed:
            raise self._still_running()
        if self.limits.deadline:
            await self._extend()
            notes.append("what is unfinished has at least that deadline from now")
        return continued(self.run, self.caller.via, "; ".join(notes))

    def _chosen(self, jobs: list[JobRecord]) -> list[JobRecord]:
        named = self.job.job if self.job else None
        return jobs_to_rerun(jobs, named, failed=self.failed, live=self.run.live)

    async def _send(self, verb: str) -> None:
        call = {"caller": self.caller, "limits": self.limits, "text": self.message, "failed": self.failed}
        command = Command.model_validate({"verb": verb, "job": self.job and self.job.job} | call)
        await self.engine.owners.send(self.run, command)

    async def _plan(self, again: list[JobRecord]) -> Plan:
        plan = await self.engine.plan_resume(self.run, self.caller, self.limits, again)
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
        await engine.take_over(run, plan, Rerun(again, self.message))
        await engine.store.catch_up()
        return self._handle(plan, again)

    def _handle(self, plan: Plan, again: list[JobRecord]) -> Handle:
        total = sum(self.engine.store.counts(self.run.key).values())
        return dispatched(plan, [job.request for job in again], resumed_of=total)

    def _of_batch(self) -> list[JobRecord]:
        jobs = self.engine.store.jobs(self.run.key)
        again = self._chosen(jobs) or (jobs if self.message and len(jobs) == 1 else [])
        if again or self.run.state == "running":
            return again
        has_failures = self.run.state == "failed"
        raise self._nothing_to_do("name a job to run it again" + ", or pass failed=true" * has_failures)

    def _of_fleet(self) -> list[JobRecord]:
        """A fleet itself runs again whatever its round still lacks."""
        if self.run.state == "done" and not (self.job or self.message):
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
        elif addressed and addressed.state == "queued" and addressed.terminal:
            what = f"job {addressed.job} has not started, so it cannot read a line yet"
            remedy = "wait for its prompt with mur_job_output and wait_seconds"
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

    async def _type(self, job: JobRecord) -> None:
        if any(len(line.encode()) > _TYPED_BYTES for line in (self.message or "").split("\n")):
            what = f"a terminal takes lines of at most {_TYPED_BYTES} bytes"
            raise MurError("E-ARG-005", what, "put the text in a file, and name that")
        # Typing is running a command, so the caller must have been able to start this job.
        await self.engine.plan_resume(self.run, self.caller, Limits(), [job])
        if job.auto_approve and self.caller.via == "mcp":
            require_yes(Catalog(self.engine.home))
        await self._send("type")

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
