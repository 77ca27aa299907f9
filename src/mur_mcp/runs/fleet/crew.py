"""Giving a fleet's capsules their jobs, and keeping the record from which a fleet resumes."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, Field

from mur_mcp.runs.fleet.routing import Step
from mur_mcp.runs.logs import read_tail
from mur_mcp.runs.request import JobRequest
from mur_mcp.runs.scheduling.live_run import LiveRun, Order
from mur_mcp.runs.store.reader import JobRecord, Store, job_folder
from mur_mcp.session.fence import fenced

_RESULT_BYTES = 8000
_READ_BYTES = 256 * 1024


class Checkpoint(BaseModel):
    model_config = ConfigDict(defer_build=True)

    round: int = 0
    # This round's plan; empty until it is made.
    steps: list[Step] = Field(default_factory=list)
    # This round's jobs, by what each is for.
    jobs: dict[str, int] = Field(default_factory=dict)
    jobs_made: int = 0
    checks_made: int = 0
    feedback: str = ""
    instructions: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Result:
    job: JobRecord
    output: str

    def report(self) -> str:
        """For the router, other members and the caller: how it ended always comes with what it said."""
        job, clipped = self.job, len(self.output) > _RESULT_BYTES
        output = f"[…]{self.output[-_RESULT_BYTES:]}" if clipped else self.output
        return "\n".join(filter(None, (f"{job.agent}: {job.settlement}", fenced(output), job.advice)))


class Crew:
    def __init__(self, run: LiveRun, store: Store, again: Sequence[Order], message: str | None) -> None:
        self._run, self._store, self._message = run, store, message
        self._again = {order.number for order in again}
        saved = store.checkpoint(store.run(run.id))
        self.state = Checkpoint.model_validate_json(saved) if saved else Checkpoint()

    def save(self) -> None:
        self._run.ledger.set_run(checkpoint=self.state.model_dump_json(), round=self.state.round)

    async def perform(
        self, purpose: str, agent: str, task: str, *, context: str = "", check: bool = False
    ) -> Result:
        """Runs a job, unless this round has a finished one for `purpose`. A stopped one is continued."""
        run, state = self._run, self.state
        env = (("MUR_FLEET_CONTEXT", context[-30_000:]),) if context else ()
        number = state.jobs.get(purpose)
        earlier = self._store.jobs(run.ledger.key, "AND job = ?", number)
        if earlier and not check:
            job = earlier[0]
            if job.state == "done" and job.job not in self._again:
                return self._result(job)
            run.ledger.requeue([job.job])
            order = Order.again(job, self._message)._replace(env=env)
        else:
            number = -(state.checks_made + 1) if check else state.jobs_made
            state.checks_made, state.jobs_made = state.checks_made + check, state.jobs_made + (not check)
            state.jobs[purpose] = number
            self.save()
            run.ledger.add_job(number, JobRequest(agent, task, None))
            order = Order(number, agent, task, env=env)
        run.submit(order)
        await run.until_ended(order.number)
        await self._store.db.flush()
        result = self._result(self._store.jobs(run.ledger.key, "AND job = ?", order.number)[0])
        run.ledger.say("check" if check else "result", agent, f"job {order.number} · {result.report()}")
        return result

    def _result(self, job: JobRecord) -> Result:
        return Result(job, read_tail(job_folder(self._run.folder, job.job).result, _READ_BYTES)[0])
