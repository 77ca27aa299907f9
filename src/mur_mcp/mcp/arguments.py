"""The tools' arguments: their models, their schemas, and what a caller is told when they are wrong."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import from_json

from mur_mcp.config.capabilities import Grants
from mur_mcp.config.limits import Limits
from mur_mcp.config.units import problem_text
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.runs.logs import What
from mur_mcp.runs.replies.types import Show
from mur_mcp.runs.request import (
    MAX_JOBS,
    MAX_RETRIES,
    Isolation,
    JobRequest,
    Ports,
    RunRequest,
    check_jobs,
    checked_limits,
    checked_memory,
)
from mur_mcp.runs.supervisor import Until

LONGEST_WAIT = 45


def _decoded(value: object) -> object:
    """Some clients send an array or an object as its JSON text."""
    with suppress(ValueError):
        return from_json(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    return value


def _job_list(value: object) -> object:
    jobs = _decoded(value)
    if isinstance(jobs, list) and len(jobs) > MAX_JOBS:
        check_jobs(jobs)  # refuses them before each is validated
    return jobs


def _name_list(value: object) -> object:
    return [value] if isinstance(value := _decoded(value), str) else value


def number_or_name(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch("-?[0-9]{1,9}", value) else value


Wait = Annotated[
    float, Field(ge=0, allow_inf_nan=False), AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT))
]
WaitForEnd = Annotated[Wait, Field(description=f"For the end; at most {LONGEST_WAIT}")]
Cwd = Annotated[str | None, Field(description="Absolute path. Default: a new, empty folder")]
Names = Annotated[tuple[str, ...], BeforeValidator(_name_list)]
# A name works too, but a schema with two types is not flat.
JobChoice = Annotated[int | str | None, BeforeValidator(number_or_name), WithJsonSchema({"type": "integer"})]


class ToolArguments(BaseModel):
    """What every tool's arguments have in common."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_absent(cls, given: Any) -> Any:
        """Some models fill every optional argument with an empty string. An empty message can be Enter."""
        if not isinstance(given, dict) or all(given.values()):
            return given
        optional = {name for name, field in cls.model_fields.items() if not field.is_required()} - {"message"}
        kept = ((name, value) for name, value in given.items() if value != "" or name not in optional)
        return {name: value for name, value in kept if value is not None}


class Bounded(ToolArguments):
    """The limits that a call may set."""

    deadline: str | None = Field(None, description="Such as 90s or 1h30m")
    stuck: str | None = Field(None, description="Longest without progress, or off")
    cost_usd: float | None = Field(None, description="Spending cap")

    @property
    def limits(self) -> Limits:
        return checked_limits(self.deadline, self.stuck, self.cost_usd)


class GrantsGiven(ToolArguments):
    read: Names = ()
    write: Names = ()
    env: Names = ()


class Starting(Bounded):
    """What every call that starts a run takes."""

    cwd: Cwd = None
    grants: Annotated[GrantsGiven, BeforeValidator(_decoded)] = Field(
        default_factory=GrantsGiven, description="Paths and variables to open"
    )

    @property
    def options(self) -> dict[str, Any]:
        """The fields of its RunRequest."""
        given = self.model_dump(include=set(RunRequest.model_fields))
        return given | {"limits": self.limits, "grants": Grants(**given["grants"])}


class Job(ToolArguments):
    """One entry of `jobs`."""

    description: str = Field(description="A command line, or an agent's prompt")
    agent: str | None = None
    cwd: str | None = None
    name: str | None = None
    after: Names = Field((), description="Jobs to be done, or ready, first: NAME or RUN_ID/NAME")
    ready: str | None = Field(
        None, description="Makes it a service: port:N, output:TEXT, command:CMD or a URL"
    )
    terminal: bool = Field(False, description="Give it a pty; mur_job_resume types into it")


class ParallelJobs(Starting):
    jobs: Annotated[list[Job], BeforeValidator(_job_list)]
    agent: str = Field("shell", description="The capsule")
    max_concurrency: int = Field(8, ge=1, le=MAX_JOBS)
    isolation: Isolation = Field(
        "none", description="copy: work on a copy of cwd. worktree: and make a branch"
    )
    ports: Ports = Field("shared", description="private: each job has its own localhost")
    fail_fast: bool = False
    retries: int = Field(0, ge=0, le=MAX_RETRIES)
    memory: str | None = Field(None, description="Each job's bound, such as 8GiB")
    wait_seconds: WaitForEnd = 0
    yes: bool = Field(False, description="Approve every tool call, if allowed")
    run_id: str | None = Field(None, description="Your own id, for safe retries")

    @property
    def batch(self) -> list[JobRequest]:
        return [
            JobRequest(
                job.agent or self.agent,
                job.description,
                job.cwd or self.cwd,
                job.name,
                job.after,
                job.ready,
                job.terminal,
            )
            for job in self.jobs
        ]

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"cwd": None, "memory": checked_memory(self.memory)}


class FleetRun(Starting):
    fleet: str
    goal: str | None = Field(None, description="Absent: the fleet loops on its own goal")
    loop: bool | None = Field(None, description="Repeat rounds until done")
    isolation: Isolation = "none"
    ports: Ports = "shared"
    wait_seconds: Wait = 0
    run_id: str | None = None


class StatusQuery(ToolArguments):
    run_id: str | None = Field(None, description="Absent: list recent runs")
    wait_seconds: WaitForEnd = 0
    until: Until = Field("end", description="What ends the wait")
    show: Show = Field("all", description="problems: only those. details: times, memory, folders")
    cursor: str | None = None


class OutputQuery(ToolArguments):
    run_id: str
    job: JobChoice = None
    offset: int | None = Field(None, ge=0, description="Byte to start at")
    tail: int | None = Field(None, ge=1, description="Only the last lines")
    grep: str | None = Field(None, max_length=1000, description="Plain text. With no job: in all jobs")
    what: What = "output"
    attempt: int | None = Field(None, description="From 1")
    file: str | None = Field(None, description="A file or image that the job made")
    wait_seconds: Wait = Field(0, description="For a match, or new output")


class RunOrJob(ToolArguments):
    run_id: str
    job: JobChoice = None


class ResumeCall(Bounded):
    run_id: str
    job: JobChoice = None
    failed: bool = Field(False, description="Rerun the failed jobs, and what they skipped")
    message: str | None = Field(None, description="For an agent, or a terminal: a line, '' for Enter, ^C, ^D")
    restart: bool = Field(False, description="Of a service")
    wait_seconds: Wait = Field(0, description="For a terminal's answer, or the end")


class ChosenChanges(RunOrJob):
    attempt: int | None = None
    paths: Names = Field((), description="Default: all")

    @property
    def choice(self) -> dict[str, Any]:
        return {"attempt": self.attempt, "paths": self.paths or None}


class CatalogQuery(ToolArguments):
    name: str | None = None
    cursor: str | None = None


class CapsuleOptions(ToolArguments):
    """What a capsule's tool takes beside its own input."""

    cwd: str | None = None
    wait_seconds: Wait = 0


class CapsuleTask(CapsuleOptions):
    """For a capsule that declares no input of its own."""

    task: str


A = TypeVar("A", bound=ToolArguments)


def with_absolute_paths(grants: Mapping[str, Any]) -> dict[str, Any]:
    """For the operator, who names paths from where they stand."""
    absolute = dict(grants)
    for kind in ("read", "write"):
        paths = [grants[kind]] if isinstance(grants.get(kind), str | Path) else grants.get(kind) or ()
        absolute[kind] = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    return absolute


def parse(model: type[A], arguments: dict[str, Any]) -> A:
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        raise _explain(model, error) from None


def _explain(model: type[ToolArguments], error: ValidationError) -> MurError:
    problems = error.errors(include_url=False)
    # A misspelt name also shows as a missing one; the misspelling is the cause.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    path = problem["loc"]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    if problem["type"] == "extra_forbidden":
        known = (model if len(path) == 1 else Job if path[0] == "jobs" else GrantsGiven).model_fields
        return MurError("E-ARG-001", f"unknown argument {quoted(place)}", nearest(str(path[-1]), known))
    if problem["type"] == "missing":
        return MurError("E-ARG-001", f"missing argument {quoted(place)}", "add it and call again")
    example = '{"description": …}' if path[:1] == ("jobs",) else '{"read": […]}'
    wrong = f"must be an object: {example}" if problem["type"] == "model_type" else problem_text(error)
    return MurError("E-ARG-001", f"bad argument {quoted(place)}: {wrong}, not {quoted(problem['input'], 60)}")


Schema = dict[str, Any]

_DEEPEST = 8
_SCHEMA_MAPS, _SCHEMA_VALUES = ("properties", "patternProperties"), ("items", "additionalProperties")
_KEPT = (
    "type description default enum const required format pattern "
    "minimum maximum exclusiveMinimum exclusiveMaximum "
    "minLength maxLength minItems maxItems uniqueItems"
)


def flattened(schema: Schema) -> Schema:
    """As every client accepts it: with no $ref, no anyOf and no null."""
    return {"properties": {}} | _flatten(schema, schema, _DEEPEST) | {"type": "object"}


@cache
def schema_of(model: type[BaseModel]) -> Schema:
    """Without docstrings, bounds and empty defaults: a caller pays for each word, and an error names them."""
    schema = model.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        part.pop("description", None)
        for field in part["properties"].values():
            for key in ("minimum", "maximum", "maxLength", *["default"] * (not field.get("default"))):
                field.pop(key, None)
    return flattened(schema)


def _flatten(part: Any, root: Schema, depth: int) -> Schema:
    """What cannot be said plainly is left out, which only makes the schema accept more."""
    if not isinstance(part, dict) or not depth:
        return {}
    target: Any = root if str(part.get("$ref")).startswith("#/") else None
    for name in str(part.get("$ref")).split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    listed = part.get("anyOf") or part.get("oneOf")
    choices = [each for each in listed if each != {"type": "null"}] if isinstance(listed, list) else []
    flat = _flatten(choices[0] if len(choices) == 1 else target, root, depth - 1)
    flat |= {key: part[key] for key in _KEPT.split() if part.get(key) is not None}
    if isinstance(flat.get("type"), list):
        types = [name for name in flat.pop("type") if name != "null"]
        flat |= {"type": types[0]} if len(types) == 1 else {}
    for key in (key for key in _SCHEMA_MAPS if isinstance(part.get(key), dict)):
        flat[key] = {name: _flatten(inner, root, depth - 1) for name, inner in part[key].items()}
    for key in (key for key in _SCHEMA_VALUES if key in part):
        flat[key] = part[key] if isinstance(part[key], bool) else _flatten(part[key], root, depth - 1)
    return flat
