"""What a fleet's members are told beside their tasks."""

from collections.abc import Sequence
from dataclasses import replace

from mur_mcp.config.fleet import FleetFile
from mur_mcp.job.seam import JobSpec
from mur_mcp.records.text import fenced
from mur_mcp.runs.fleet.steps import Checkpoint
from mur_mcp.runs.scheduling.endings import RESULTS_CHARS, Result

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
