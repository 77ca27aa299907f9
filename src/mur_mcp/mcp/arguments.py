"""The tools' arguments: their models, their schemas, and what a caller is told when they are wrong."""

import re
from functools import cache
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


def _job_list(value: object) -> object:
    # Some clients send an array as its JSON text.
    jobs = from_json(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if isinstance(jobs, list) and len(jobs) > MAX_JOBS:
        check_jobs(jobs)  # refuses them before each is validated
    return jobs


def _name_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def number_or_name(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch("-?[0-9]{1,9}", value) else value


Wait = Annotated[
    float, Field(ge=0, allow_inf_nan=False), AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT))
]
WaitForEnd = Annotated[Wait, Field(description=f"Wait up to this long for the end (at most {LONGEST_WAIT})")]
Cwd = Annotated[
    str | None, Field(description="Absolute path of the folder to work in. Default: a new, empty one")
]
Isolated = Annotated[
    Isolation,
    Field(description="copy: work on a copy of cwd, then mur_job_apply. worktree: also make a git branch"),
]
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

    deadline: str | None = Field(None, description="Time limit, such as 90s or 1h30m")
    stuck: str | None = Field(None, description="Stop an agent after this long without progress, or off")
    cost_usd: float | None = Field(None, description="Spending cap for the whole run")

    @property
    def limits(self) -> Limits:
        return checked_limits(self.deadline, self.stuck, self.cost_usd)

    @property
    def options(self) -> dict[str, Any]:
        """The fields of its RunRequest."""
        return self.model_dump(include=set(RunRequest.model_fields)) | {"limits": self.limits}


class Job(ToolArguments):
    """One entry of `jobs`."""

    description: str = Field(description="The task: a command line, or an agent's prompt")
    agent: str | None = None
    cwd: str | None = None
    name: str | None = None
    after: Annotated[tuple[str, ...], BeforeValidator(_name_list)] = Field(
        (), description="Names of jobs that must be done, or ready, first"
    )
    ready: str | None = Field(
        None,
        description="port:5432 or output:TEXT. Makes it a service, stopped when the jobs after it have ended",
    )
    terminal: bool = Field(False, description="Give it a pty; mur_job_resume types into it")


class ParallelJobs(Bounded):
    jobs: Annotated[list[Job], BeforeValidator(_job_list)]
    agent: str = Field("shell", description="The capsule, for jobs that name none")
    cwd: Cwd = None
    max_concurrency: int = Field(8, ge=1, le=MAX_JOBS)
    isolation: Isolated = "none"
    ports: Ports = Field("shared", description="private: each job has its own localhost")
    fail_fast: bool = Field(False, description="The first failure stops the rest")
    retries: int = Field(0, ge=0, le=MAX_RETRIES, description="Reruns of a failed command")
    memory: str | None = Field(None, description="Each job's bound, such as 8GiB")
    wait_seconds: WaitForEnd = 0
    yes: bool = Field(False, description="Approve every tool call, if the operator allows that")
    run_id: str | None = Field(None, description="Your own id, which makes the call safe to retry")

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


class FleetRun(Bounded):
    fleet: str
    goal: str | None = Field(None, description="Absent: the fleet loops on its own goal")
    cwd: Cwd = None
    loop: bool | None = Field(None, description="Repeat rounds until done. Default with a goal: one round")
    isolation: Isolation = "none"
    ports: Ports = "shared"
    wait_seconds: Wait = 0
    run_id: str | None = None


class StatusQuery(ToolArguments):
    run_id: str | None = Field(None, description="Absent: list recent runs")
    wait_seconds: WaitForEnd = 0
    until: Until = Field("end", description="failure: the wait also ends when a job has failed")
    show: Show = Field("all", description="problems: leave out jobs that passed, group like failures")
    cursor: str | None = Field(None, description="next_cursor, for more jobs")


class OutputQuery(ToolArguments):
    run_id: str
    job: JobChoice = None
    offset: int | None = Field(None, ge=0, description="Byte to start at")
    tail: int | None = Field(None, ge=1, description="Only the last lines")
    grep: str | None = Field(
        None, max_length=1000, description="Only lines with this plain text. With no job: of all jobs"
    )
    what: What = "output"
    attempt: int | None = Field(None, description="From 1. Default: the latest")
    file: str | None = Field(None, description="A file or image that the job made")
    wait_seconds: Wait = Field(0, description="Wait for grep to match, or for new output")


class RunOrJob(ToolArguments):
    run_id: str
    job: JobChoice = None


class ResumeCall(Bounded):
    run_id: str
    job: JobChoice = None
    failed: bool = Field(False, description="Rerun the failed jobs, and what they skipped")
    message: str | None = Field(
        None, description="For an agent: an answer or a new instruction. For a terminal: a line"
    )


class CatalogQuery(ToolArguments):
    name: str | None = None
    cursor: str | None = None


class CapsuleOptions(ToolArguments):
    """What a capsule's tool takes beside its own input."""

    cwd: Cwd = None
    wait_seconds: WaitForEnd = 0


class CapsuleTask(CapsuleOptions):
    """For a capsule that declares no input of its own."""

    task: str


A = TypeVar("A", bound=ToolArguments)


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
        known = (Job if len(path) > 1 else model).model_fields
        return MurError("E-ARG-001", f"unknown argument {quoted(place)}", nearest(str(path[-1]), known))
    if problem["type"] == "missing":
        return MurError("E-ARG-001", f"missing argument {quoted(place)}", "add it and call again")
    wrong = (
        'must be an object: {"description": …}' if problem["type"] == "model_type" else problem_text(error)
    )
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
    """Without the models' docstrings, since a caller pays for every word."""
    schema = model.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        part.pop("description", None)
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
