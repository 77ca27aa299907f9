"""What a caller asked for. It is stored with the run, so that any server can resume it."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from mur_mcp.config.limits import Limits
from mur_mcp.config.units import Size, problem_text
from mur_mcp.errors import MurError, quoted

MAX_JOBS = 10_000
# Linux passes at most 128 KiB in one argument, and a command's task is one.
MAX_TASK_BYTES = 120 * 1024
MAX_REQUEST_BYTES = 16 << 20
MAX_RETRIES = 20
_LEAST_MEMORY = 1 << 20

_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


Via = Literal["mcp", "cli"]
Isolation = Literal["none", "worktree", "copy"]
Ports = Literal["shared", "private"]

_SINCE_VERSION_2 = ("fail_fast", "retries", "memory", "ports")


class JobRequest(NamedTuple):
    """One job of a call."""

    agent: str
    task: str
    cwd: str | None
    name: str | None = None
    # The names of the jobs that it follows.
    after: tuple[str, ...] = ()
    # Makes it a service: `port:N` or `output:TEXT`.
    ready: str | None = None
    terminal: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.name or self.after or self.ready or self.terminal)


class Caller(BaseModel):
    """Who asks for something. An attempt has the authority of its caller, and no more."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    via: Via = "mcp"
    attended: bool = False
    capsule_folders: tuple[str, ...] = ()


class RunRequest(BaseModel):
    """The arguments of a call that hold for all its jobs, and who made it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    # A model's call is held to the operator's allowlists and caps; a person at the command line is the
    # operator.
    via: Via
    attended: bool = False
    limits: Limits = Field(default_factory=Limits)
    isolation: Isolation = "none"
    max_concurrency: int = 8
    yes: bool = False
    capsule_folders: tuple[str, ...] = ()
    manifest: str | None = None
    fleet: str | None = None
    goal: str | None = None
    loop: bool | None = None
    cwd: str | None = None
    fail_fast: bool = False
    retries: int = 0
    # Each job's bound, in bytes.
    memory: int | None = None
    ports: Ports = "shared"

    def digest(self, jobs: Sequence[JobRequest]) -> str:
        """Equal for the same call, through whichever server it came."""
        call = self.model_dump_json(exclude={"via", "attended", "capsule_folders", *self._unused_additions()})
        listed = [job[:3] if job.is_plain else job for job in jobs]
        return hashlib.sha256(json.dumps([call, listed]).encode()).hexdigest()

    def suits_version_1(self, jobs: Sequence[JobRequest]) -> bool:
        """Whether a server of the store's first version would run this rightly."""
        plain = self.isolation == "none" and all(job.is_plain for job in jobs)
        return plain and len(self._unused_additions()) == len(_SINCE_VERSION_2)

    def _unused_additions(self) -> list[str]:
        fields = RunRequest.model_fields
        return [name for name in _SINCE_VERSION_2 if getattr(self, name) == fields[name].default]

    def resumed_by(self, caller: Caller, limits: Limits, *, models_may_approve: bool) -> "RunRequest":
        """A person's --yes does not pass to a model that resumes the run."""
        changes = {
            "via": caller.via,
            "attended": caller.attended,
            "yes": self.yes and (caller.via == "cli" or models_may_approve),
            "capsule_folders": tuple(dict.fromkeys((*self.capsule_folders, *caller.capsule_folders))),
        }
        return self.with_limits(limits).model_copy(update=changes)

    def with_limits(self, limits: Limits) -> "RunRequest":
        return self.model_copy(
            update={"limits": self.limits.model_copy(update=limits.model_dump(exclude_none=True))}
        )


def check_run_id(run_id: str) -> None:
    if not _RUN_ID.fullmatch(run_id):
        remedy = "use up to 128 letters, digits, '.', '_' and '-', starting with a letter or digit"
        raise MurError("E-ARG-001", f"run_id {quoted(run_id)} is not a valid id", remedy)


def check_text(text: str, name: str) -> int:
    """Returns its size in bytes."""
    try:
        size = len(text.encode())
    except UnicodeError:
        raise MurError("E-ARG-001", f"{name} is not valid Unicode", "remove the stray bytes") from None
    if size > MAX_TASK_BYTES:
        what = f"{name} is too large: {size} bytes, over the limit of {MAX_TASK_BYTES}"
        raise MurError("E-ARG-005", what, "put the text in a file, and name that")
    if "\0" in text:
        raise MurError("E-ARG-001", f"{name} holds a NUL character", "remove it")
    if not text.strip():
        raise MurError("E-ARG-001", f"{name} is empty", "say what to do")
    return size


def check_jobs(jobs: Sequence[JobRequest]) -> None:
    if not 1 <= len(jobs) <= MAX_JOBS:
        code = "E-ARG-005" if jobs else "E-ARG-001"
        raise MurError(code, f"jobs has {len(jobs)} entries", f"send 1 to {MAX_JOBS:,} jobs in one call")
    size = sum(check_text(job.task, f"jobs[{number}].description") for number, job in enumerate(jobs))
    if size > MAX_REQUEST_BYTES:
        raise MurError(
            "E-ARG-005", f"the jobs are too large: {size} bytes, over the limit of {MAX_REQUEST_BYTES}"
        )


def checked_limits(deadline: str | None, stuck: str | None, cost_usd: float | None) -> Limits:
    try:
        return Limits.model_validate({"deadline": deadline, "stuck": stuck, "cost_usd": cost_usd})
    except ValidationError as error:
        raise MurError("E-ARG-001", f"bad {error.errors()[0]['loc'][0]}: {problem_text(error)}") from None


def checked_memory(memory: str | None) -> int | None:
    try:
        size = None if memory is None else TypeAdapter(Size).validate_python(memory)
    except ValidationError as error:
        raise MurError("E-ARG-001", f"bad memory: {problem_text(error)}") from None
    if size is not None and size < _LEAST_MEMORY:
        raise MurError(
            "E-ARG-001", f"bad memory: no process starts in {size} bytes", "add a unit, as in 8GiB"
        )
    return size
