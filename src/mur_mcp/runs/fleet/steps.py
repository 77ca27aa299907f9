"""Submitting a fleet's jobs, and keeping the record from which a fleet resumes."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field

from mur_mcp.job.seam import Settlement
from mur_mcp.runs.fleet.routing import Step
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.request import JobRequest
from mur_mcp.runs.scheduling.attempt import QueuedJob
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.scheduling.endings import Result
from mur_mcp.runs.store import Store

CHECK = "check"


class Checkpoint(BaseModel):
    """How far a fleet has come."""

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
    # Whether the last of them has yet to reach a member.
    unheard: bool = False


def purpose_of(step_id: str | None) -> str:
    return f"step {step_id}"


class RoundJobs:
    """The jobs of a fleet's current round. One that is done is not run again; any other is continued."""

    def __init__(
        self, driver: RunDriver, plan: Plan, store: Store, again: Sequence[int], message: str | None
    ) -> None:
        """`again` are jobs to run even if they are done, and `message` is for those that are continued."""
        self._driver, self._plan, self._store = driver, plan, store
        self._again, self._message = set(again), message
        self._writer, self._folder = driver.reporter.writer, driver.reporter.folder
        self._results: dict[int, Result] = {}
        saved = store.checkpoint(self._writer.key)
        self.state = Checkpoint.model_validate_json(saved) if saved else Checkpoint()

    def save(self) -> None:
        self._writer.set_run(checkpoint=self.state.model_dump_json(), round=self.state.round)

    def close_round(self, feedback: str) -> None:
        self.state.steps, self.state.jobs, self.state.feedback = [], {}, feedback
        self._results.clear()
        self.save()

    def step_of(self, number: int) -> Step | None:
        return next((s for s in self.state.steps if self.state.jobs.get(purpose_of(s.id)) == number), None)

    def has_step_to_continue(self) -> bool:
        numbers = [self.state.jobs.get(purpose_of(step.id), -1) for step in self.state.steps]
        jobs = self._store.jobs_numbered(self._writer.key, [number for number in numbers if number >= 0])
        interrupted = any(job.state not in ("done", "failed") or job.job in self._again for job in jobs)
        return interrupted or len(jobs) < len(numbers)

    def inputs_of(self, step: Step) -> list[Result]:
        return [self._result(self.state.jobs[purpose_of(name)]) for name in step.depends_on]

    def ended(self, job: QueuedJob, ending: Settlement) -> Result:
        result = Result.of_ending(job.number, job.request.agent, ending, self._folder)
        self._results[job.number] = result
        kind = CHECK if job.number < 0 else "result"
        self._writer.say(kind, job.request.agent, f"job {job.number} · {result.report()}")
        return result

    async def perform(self, purpose: str, agent: str, task: str) -> Result:
        """The router's job or the check. A check is always made anew, since the files may have changed."""
        if purpose == CHECK:
            self.state.jobs.pop(CHECK, None)
        return (
            await self._perform({purpose: JobRequest(agent, task, None, f"{self.state.round}:{purpose}")})
        )[0]

    async def perform_steps(self) -> list[Result]:
        number = self.state.round
        return await self._perform(
            {
                purpose_of(step.id): JobRequest(
                    step.member,
                    step.task,
                    None,
                    f"{number}.{step.id}",
                    tuple(f"{number}.{name}" for name in step.depends_on),
                )
                for step in self.state.steps
            }
        )

    async def _perform(self, requests: dict[str, JobRequest]) -> list[Result]:
        numbered = {self._number(purpose): request for purpose, request in requests.items()}
        self.save()
        earlier = {job.job: job for job in self._store.jobs_numbered(self._writer.key, list(numbered))}
        done = {job.job for job in earlier.values() if job.state == "done"} - self._again
        pending = {request.name: number for number, request in numbered.items() if number not in done}
        jobs = []
        for number in pending.values():
            request = numbered[number]
            after = tuple(pending[name] for name in dict.fromkeys(request.after) if name in pending)
            if number in earlier:
                self._writer.requeue([number])
                jobs.append(QueuedJob.again(earlier[number], self._plan, after, self._message))
            else:
                self._writer.add_job(number, request)
                jobs.append(QueuedJob(number, request, self._plan, after))
        self._driver.submit(jobs)
        await self._driver.until_finished()
        await self._writer.flush()
        return [self._result(number) for number in numbered]

    def _number(self, purpose: str) -> int:
        state = self.state
        if purpose == CHECK:
            state.checks_made += 1
            state.jobs[purpose] = -state.checks_made
        elif purpose not in state.jobs:
            state.jobs[purpose], state.jobs_made = state.jobs_made, state.jobs_made + 1
        return state.jobs[purpose]

    def _result(self, number: int) -> Result:
        if number not in self._results:
            (job,) = self._store.jobs_numbered(self._writer.key, [number])
            self._results[number] = Result.of(job, job.agent, self._folder)
        return self._results[number]
