"""A fleet's round: asking its router, running the jobs that it plans, and the record to resume from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.fleet import FleetFile
from mur_mcp.config.units import problem_text
from mur_mcp.errors import MurError, quoted
from mur_mcp.job.seam import JobSpec
from mur_mcp.records.text import fenced
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.request import JobRequest, check_text
from mur_mcp.runs.scheduling.attempt import QueuedJob, Rerun
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.scheduling.endings import RESULTS_CHARS, Result
from mur_mcp.runs.store import Store

MAX_STEPS = 32
_MAX_BRACES = 200

_TAKES = {"agent": "a prompt", "command": "a command line", "script": "its input", "tool": "its input"}


class PlanStep(BaseModel, coerce_numbers_to_str=True, defer_build=True):
    """One member's task in a round's plan."""

    id: str | None = None
    member: str
    task: str
    depends_on: list[str] = Field(default_factory=list)


class _Plan(BaseModel, defer_build=True):
    steps: list[PlanStep] = Field(min_length=1, max_length=MAX_STEPS)


class BadAnswer(Exception):
    """Says why, in words that go back to the router."""


def plan_prompt(brief: str, members: Mapping[str, Capsule]) -> str:
    team = "\n".join(
        f"- {name} (its task is {_TAKES[capsule.kind]}): {capsule.manifest.description}"
        for name, capsule in members.items()
    )
    return (
        f"You are the router of a fleet. Plan its next round.\n\n{brief}\n\nMembers:\n{team}\n\n"
        'Answer with JSON alone: {"steps": [{"id": "a", "member": '
        '"NAME", "task": "...", "depends_on": []}]}\n'
        f"Use at most {MAX_STEPS} steps. They share one folder. Steps run in parallel unless one depends on "
        "another, whose result it then receives."
    )


def replan_prompt(first_prompt: str, answer: str, reason: BadAnswer) -> str:
    return (
        f"{first_prompt}\n\nYour last plan was refused: {reason}. "
        f"It was:\n{fenced(answer[-4000:])}\nPlan again."
    )


def verdict_prompt(brief: str, criterion: str, results: str) -> str:
    return (
        f"You are the router of a fleet. Judge whether its work is finished.\n\n{brief}\n\n"
        f"It is finished when: {criterion or 'the goal is met'}\n\nThis round's results:\n{results}\n\n"
        'Answer with JSON alone: {"done": true or false, "reason": "..."}'
    )


def _last_object_with(key: str, text: str) -> dict[str, Any]:
    """Models wrap JSON in prose and fences, so it is looked for wherever it starts."""
    decoder, found, start = json.JSONDecoder(), None, text.find("{")
    for _ in range(_MAX_BRACES):
        if start < 0:
            break
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            found = value if key in value else found
        start = text.find("{", end)
    if found is None:
        raise BadAnswer(f'it holds no valid JSON object with "{key}"')
    return dict(found)


def read_plan(text: str, members: Sequence[str]) -> list[PlanStep]:
    try:
        steps = _Plan.model_validate(_last_object_with("steps", text)).steps
    except ValidationError as error:
        raise BadAnswer(f"{'.'.join(map(str, error.errors()[0]['loc']))}: {problem_text(error)}") from None
    for number, step in enumerate(steps, 1):
        step.id = step.id or f"s{number}"
    ids = [step.id for step in steps]
    for step in steps:
        _check_step(step, ids, members)
    try:
        TopologicalSorter({step.id: step.depends_on for step in steps}).prepare()
    except CycleError as error:
        raise BadAnswer(f"its dependencies form a cycle: {quoted(error.args[1])}") from None
    return steps


def _check_step(step: PlanStep, ids: Sequence[str | None], members: Sequence[str]) -> None:
    if step.member not in members:
        raise BadAnswer(f"unknown member {quoted(step.member)}; the members are {', '.join(members)}")
    if ids.count(step.id) > 1:
        raise BadAnswer(f"duplicate step id {quoted(step.id)}")
    if missing := [name for name in step.depends_on if name not in ids]:
        raise BadAnswer(f"step {quoted(step.id)} depends on {quoted(missing[0])}, which is no step")
    try:
        check_text(step.task, f"the task of step {quoted(step.id)}")
    except MurError as error:
        raise BadAnswer(error.what) from None


def read_verdict(text: str) -> tuple[bool, str]:
    """Only an explicit `"done": true` ends a fleet; prose that sounds finished does not."""
    try:
        verdict = _last_object_with("done", text)
    except BadAnswer as reason:
        return False, f"the router gave no verdict: {reason}"
    return verdict["done"] is True, str(verdict.get("reason", ""))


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

    def __init__(self, driver: RunDriver, plan: Plan, store: Store, again: Rerun) -> None:
        """The jobs in `again` run even if they are done."""
        self._driver, self._plan, self._store = driver, plan, store
        self._again, self._message = {job.job for job in again.jobs}, again.message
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
