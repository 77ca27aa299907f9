"""What a caller asked for. It is stored with the run, so that any server can resume it."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mur_mcp.config.limits import Limits
from mur_mcp.config.units import problem_text
from mur_mcp.errors import MurError, quoted

MAX_JOBS = 10_000
# Linux passes at most 128 KiB in one argument, and a command's task is one.
MAX_TASK_BYTES = 120 * 1024
MAX_REQUEST_BYTES = 16 << 20

_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")

Via = Literal["mcp", "cli"]


class JobRequest(NamedTuple):
    agent: str
    task: str
    cwd: str | None


class RunRequest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    # A model's call is held to the operator's allowlists and caps; a person at the command line is the
    # operator.
    via: Via
    attended: bool = False
    limits: Limits = Field(default_factory=Limits)
    isolation: Literal["none", "worktree"] = "none"
    max_concurrency: int = 8
    yes: bool = False
    capsule_folders: tuple[str, ...] = ()
    manifest: str | None = None
    fleet: str | None = None
    goal: str | None = None
    loop: bool | None = None
    cwd: str | None = None

    def digest(self, jobs: Sequence[JobRequest]) -> str:
        """Equal for the same call, through whichever server it came."""
        call = self.model_dump_json(exclude={"via", "attended", "capsule_folders"})
        return hashlib.sha256(json.dumps([call, jobs]).encode()).hexdigest()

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
