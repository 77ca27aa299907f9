"""The tools' arguments, and what a caller is told when they are wrong."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from mur_mcp.config.limits import Limits
from mur_mcp.config.units import problem_text
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.runs.logs import What
from mur_mcp.runs.request import MAX_JOBS, checked_limits

LONGEST_WAIT = 45


def _job_list(value: object) -> object:
    # Some clients send an array as its JSON text.
    jobs = from_json(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if isinstance(jobs, list) and len(jobs) > MAX_JOBS:
        raise MurError(
            "E-ARG-005", f"jobs has {len(jobs)} entries", f"send 1 to {MAX_JOBS:,} jobs in one call"
        )
    return jobs


Wait = Annotated[
    float,
    Field(
        ge=0, allow_inf_nan=False, description=f"Wait up to this long for the end (at most {LONGEST_WAIT})"
    ),
    AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT)),
]
Cwd = Annotated[
    str | None, Field(description="Absolute path of the folder to work in. Default: a new, empty one")
]
Isolation = Annotated[
    Literal["none", "worktree"],
    Field(description="worktree: work on a copy of the git repository; changes go to a branch"),
]
Number = Annotated[int, Field(ge=0)]


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_absent(cls, given: Any) -> Any:
        """Some models fill every optional argument with an empty string."""
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        return {
            name: value
            for name, value in given.items()
            if value is not None and (value != "" or name not in fields or fields[name].is_required())
        }


class Bounded(Arguments):
    deadline: str | None = Field(default=None, description="Time limit, such as 90s or 1h30m")
    stuck: str | None = Field(
        default=None, description="Stop an agent after this long without progress, or off"
    )
    cost_usd: float | None = Field(default=None, description="Spending cap for the whole run")

    @property
    def limits(self) -> Limits:
        return checked_limits(self.deadline, self.stuck, self.cost_usd)


class Job(Arguments):
    description: str = Field(description="The task: a command line, or an agent's prompt")
    agent: str | None = None
    cwd: str | None = None


class ParallelJobs(Bounded):
    jobs: Annotated[list[Job], BeforeValidator(_job_list)]
    agent: str = Field(default="shell", description="The capsule, for jobs that name none")
    cwd: Cwd = None
    max_concurrency: int = Field(default=8, ge=1, le=MAX_JOBS)
    isolation: Isolation = "none"
    yes: bool = Field(default=False, description="Approve every tool call, if the operator allows that")
    run_id: str | None = Field(default=None, description="Your own id, which makes the call safe to retry")


class FleetRun(Bounded):
    fleet: str
    goal: str | None = Field(default=None, description="Absent: the fleet loops on its own goal")
    cwd: Cwd = None
    loop: bool | None = Field(
        default=None, description="Repeat rounds until done. Default with a goal: one round"
    )
    isolation: Isolation = "none"
    run_id: str | None = None


class Status(Arguments):
    run_id: str | None = Field(default=None, description="Absent: list recent runs")
    wait_seconds: Wait = 0
    cursor: str | None = Field(default=None, description="next_cursor, for more jobs")


class Output(Arguments):
    run_id: str
    job: Number | None = None
    offset: Number | None = Field(default=None, description="Byte to start at")
    tail: int | None = Field(default=None, ge=1, description="Only the last lines")
    grep: str | None = Field(default=None, max_length=1000, description="Only lines with this plain text")
    what: What = "output"


class Cancel(Arguments):
    run_id: str
    job: Number | None = None


class Resume(Bounded):
    run_id: str
    job: Number | None = None
    message: str | None = Field(default=None, description="For an agent: an answer or a new instruction")


class CatalogQuery(Arguments):
    name: str | None = None
    cursor: str | None = None


class CapsuleOptions(Arguments):
    cwd: Cwd = None
    wait_seconds: Wait = 0


class CapsuleTask(CapsuleOptions):
    task: str


A = TypeVar("A", bound=Arguments)


def parse(model: type[A], arguments: dict[str, Any]) -> A:
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        raise _explain(model, error) from None


def _explain(model: type[Arguments], error: ValidationError) -> MurError:
    problems = error.errors(include_url=False)
    # A misspelt name also shows as a missing one; the misspelling is the cause.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    place = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]
    ).removeprefix(".")
    if problem["type"] == "extra_forbidden":
        known = (Job if len(problem["loc"]) > 1 else model).model_fields
        return MurError(
            "E-ARG-001", f"unknown argument {quoted(place)}", nearest(str(problem["loc"][-1]), known)
        )
    if problem["type"] == "missing":
        return MurError("E-ARG-001", f"missing argument {quoted(place)}", "add it and call again")
    wrong = (
        'must be an object: {"description": …}' if problem["type"] == "model_type" else problem_text(error)
    )
    return MurError("E-ARG-001", f"bad argument {quoted(place)}: {wrong}, not {quoted(problem['input'], 60)}")
