"""What a router is asked, and reading its answers."""

import json
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.units import problem_text
from mur_mcp.errors import MurError, quoted
from mur_mcp.records.text import fenced
from mur_mcp.runs.request import check_text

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


def everyone(goal: str, members: Sequence[str]) -> list[PlanStep]:
    return [PlanStep(id=member, member=member, task=goal) for member in dict.fromkeys(members)]
