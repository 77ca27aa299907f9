"""A fleet's round: submitting its jobs, briefing them, and keeping the record from which it resumes."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel, Field

from mur_mcp.config.fleet import FleetFile
from mur_mcp.job.seam import JobSpec
from mur_mcp.records.text import fenced
from mur_mcp.runs.fleet.routing import PlanStep
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.request import JobRequest
from mur_mcp.runs.scheduling.attempt import QueuedJob
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.scheduling.endings import RESULTS_CHARS, Result
from mur_mcp.runs.store import Store

CHECK = "check"


class Checkpoint(BaseModel, defer_build=True):
    """How far a fleet has come."""

    round: int = 0
    # This round's plan; empty until it is made.
    steps: list[PlanStep] = Field(default_factory=list)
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
        saved = store.checkpoint(self._writer.key)
        self.state = Checkpoint.model_validate_json(saved) if saved else Checkpoint()

    def save(self) -> None:
        self._writer.set_run(checkpoint=self.state.model_dump_json(), round=self.state.round)

    def close_round(self, feedback: str) -> None:
        self.state.steps, self.state.jobs, self.state.feedback = [], {}, feedback
        self.save()

    def step_of(self, number: int) -> PlanStep | None:
        return next((s for s in self.state.steps if self.state.jobs.get(purpose_of(s.id)) == number), None)

    def has_step_to_continue(self) -> bool:
        numbers = [self.state.jobs.get(purpose_of(step.id), -1) for step in self.state.steps]
        jobs = self._store.jobs_numbered(self._writer.key, [number for number in numbers if number >= 0])
        interrupted = any(job.state not in ("done", "failed") or job.job in self._again for job in jobs)
        return interrupted or len(jobs) < len(numbers)

    def inputs_of(self, step: PlanStep) -> list[Result]:
        return [self._result(self.state.jobs[purpose_of(name)]) for name in step.depends_on]

    async def perform(self, purpose: str, agent: str, task: str) -> Result:
        """The router's job or the check. A check is always made anew, since the files may have changed."""
        if purpose == CHECK:
            self.state.jobs.pop(CHECK, None)
        (result,) = await self._perform(
            {purpose: JobRequest(agent, task, None, f"{self.state.round}:{purpose}")}
        )
        return result

    async def perform_steps(self) -> list[Result]:
        requests, prefix = {}, f"{self.state.round}."
        for step in self.state.steps:
            after = tuple(prefix + name for name in step.depends_on)
            requests[purpose_of(step.id)] = JobRequest(
                step.member, step.task, None, f"{prefix}{step.id}", after
            )
        return await self._perform(requests)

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
        (job,) = self._store.jobs_numbered(self._writer.key, [number])
        return Result.of(job, self._folder)


_POSTS_SHOWN = 8
_VARIABLE_CHARS = 30_000


def brief(fleet: FleetFile, goal: str, state: Checkpoint, posts: Sequence[tuple[str, str]]) -> str:
    parts = [f"The fleet's goal: {goal}", *(f"Rule: {rule}" for rule in fleet.rules)]
    parts += [f"The caller adds: {message}" for message in state.instructions]
    if posts:
        lines = (f"{who}: {text[:2000]}" for who, text in posts[-_POSTS_SHOWN:])
        parts.append("Messages from the fleet:\n" + fenced("\n".join(lines)))
    if state.feedback:
        parts.append(f"The last round's results:\n{state.feedback}")
    return "\n\n".join(parts)


def briefed(spec: JobSpec, brief: str, inputs: Sequence[Result], marker: str | None) -> JobSpec:
    given = "\n\n".join(result.report() for result in inputs)[-RESULTS_CHARS:]
    given = given and f"The results that this step depends on:\n{given}"
    context = "\n\n".join(filter(None, (brief, given)))
    if spec.capsule.kind == "agent":
        ending = f'\n\nOnce the whole goal is met, write "{marker}" alone on a line.' if marker else ""
        return replace(spec, task=f"{spec.task}\n\n{context}{ending}")
    # A command line or a tool's input must stay exactly as written.
    if spec.capsule.kind == "command":
        return replace(spec, env=(*spec.env, ("MUR_FLEET_CONTEXT", context[-_VARIABLE_CHARS:])))
    return replace(spec, task=f"{spec.task}\n\n{given}") if spec.capsule.kind == "script" and given else spec
