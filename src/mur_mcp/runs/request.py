"""What a caller asked for: a call's arguments, its jobs and the order among them.

It is stored with the run, so that any server can resume it.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from mur_mcp.config.capabilities import Grants
from mur_mcp.config.limits import Limits
from mur_mcp.config.units import Size, problem_text
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.job.seam import Readiness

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


class JobRequest(NamedTuple):
    """One job of a call."""

    agent: str
    task: str
    cwd: str | None
    name: str | None = None
    # The names of the jobs that it follows. One of another run is `RUN/NAME`.
    after: tuple[str, ...] = ()
    # Makes it a service: `port:N`, `output:TEXT`, `command:LINE` or a URL.
    ready: str | None = None
    terminal: bool = False


class Caller(BaseModel, frozen=True, defer_build=True):
    """Who asks for something. An attempt has the authority of its caller, and no more."""

    # A model is held to the operator's allowlists and caps. A person at the command line is the operator.
    via: Via
    attended: bool = False
    capsule_folders: tuple[str, ...] = ()


class RunRequest(Caller, frozen=True):
    """The arguments of a call that hold for all its jobs, and who made it."""

    limits: Limits = Field(default_factory=Limits)
    isolation: Isolation = "none"
    max_concurrency: int = 8
    yes: bool = False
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
    grants: Grants = Field(default_factory=Grants)
    # A model chose the grants, so a person who only resumes the run has not approved them by that.
    grants_from_model: bool = False
    # For a fleet that an agent started: the run of that agent.
    launched_by: str | None = None

    def digest(self, jobs: Sequence[JobRequest]) -> str:
        """Equal for the same call, through whichever server it came."""
        call = self.model_dump_json(exclude=set(Caller.model_fields))
        return hashlib.sha256(json.dumps([call, jobs]).encode()).hexdigest()

    def resumed_by(self, caller: Caller, limits: Limits, *, models_may_approve: bool) -> "RunRequest":
        """A person's --yes does not pass to a model that resumes the run."""
        changes = {
            "via": caller.via,
            "grants_from_model": bool(self.grants) and (self.grants_from_model or self.via == "mcp"),
            "attended": caller.attended,
            "yes": self.yes and (caller.via == "cli" or models_may_approve),
            "capsule_folders": tuple(dict.fromkeys((*self.capsule_folders, *caller.capsule_folders))),
        }
        return self.with_limits(limits).model_copy(update=changes)

    def with_limits(self, limits: Limits) -> "RunRequest":
        return self.model_copy(
            update={"limits": self.limits.model_copy(update=limits.model_dump(exclude_none=True))}
        )


def resume_call(via: Via, run_id: str, job: int | None = None) -> str:
    """How this caller resumes a run."""
    if via == "cli":
        return f"mur-mcp resume {run_id}" + f" --job {job}" * (job is not None)
    return f"mur_job_resume run_id={run_id}" + f" job={job}" * (job is not None)


def require_attempt(job: int | None, shown: int | None, latest: int | None) -> None:
    """An action on a job is for the attempt that its caller was shown."""
    if None not in (job, shown, latest) and shown != latest:
        what = f"job {job} is at attempt {latest}, not {shown}, so nothing was done"
        raise MurError("E-ARG-006", what, "look at that attempt, and call again")


def check_run_id(run_id: str) -> None:
    if not _RUN_ID.fullmatch(run_id):
        remedy = "use up to 128 letters, digits, '.', '_' and '-', starting with a letter or digit"
        raise MurError("E-ARG-001", f"run_id {quoted(run_id)} is not a valid id", remedy)


def check_text(text: str, name: str, *, may_be_empty: bool = False) -> int:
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
    if not (may_be_empty or text.strip()):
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


MAX_LINKS = 200_000
_NAME_CHARS = 100
_READY_CHARS = 1000
_CYCLE_SHOWN = 20


def readiness(ready: str) -> Readiness:
    kind, _, value = ready.partition(":")
    if kind == "port" and re.fullmatch(" *[0-9]{1,5} *", value) and 0 < int(value) < 65536:
        return Readiness(port=int(value))
    if kind == "output" and value.strip() and len(value) <= _READY_CHARS and value.isprintable():
        return Readiness(text=value.strip())
    if kind == "command":
        check_text(value, "ready's command")
        return Readiness(command=value.strip())
    if kind in ("http", "https") and len(ready) <= _READY_CHARS and ready.isprintable() and " " not in ready:
        with suppress(ValueError):
            if (url := urlsplit(ready)).hostname in ("localhost", "127.0.0.1", "::1") and url.port != 0:
                return Readiness(port=url.port or (443 if kind == "https" else 80), url=ready)
    remedy = (
        'write "port:5432", "http://localhost:3000/health", "command:pg_isready", '
        f'or "output:" and up to {_READY_CHARS} characters of one line'
    )
    raise MurError("E-ARG-001", f"bad ready {quoted(ready)}", remedy)


class JobGraph:
    """Who follows whom, by job number. Making one refuses bad names and cycles."""

    def __init__(self, jobs: Sequence[JobRequest]) -> None:
        self.jobs = jobs
        # Only jobs that follow another have an entry.
        self._leaders, self._outside = _resolved_leaders(jobs)
        self._all_outside: dict[int, tuple[str, ...]] = {}
        self._services: dict[int, tuple[int, ...]] = {}
        self._loopbacks: dict[int, int] = {}
        for job in jobs:
            if job.ready is not None:
                readiness(job.ready)
        self._link_services(order := self._in_order())
        self._link_outside(order)

    @property
    def all_outside(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._outside.values() for name in names))

    def leaders(self, job: int) -> tuple[int, ...]:
        return self._leaders.get(job, ())

    def services(self, job: int) -> tuple[int, ...]:
        """Those that it follows, even through other jobs: tests after a migration need its database."""
        return self._services.get(job, ())

    def outside(self, job: int) -> tuple[str, ...]:
        """The jobs of other runs that it follows, even through other jobs."""
        return self._all_outside.get(job, ())

    def waits_for(self, job: int) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*self.leaders(job), *self.services(job))))

    def finished_leaders(self, job: int) -> list[int | str]:
        """The jobs whose results it builds on. A service has none yet, so its own leaders stand for it."""
        found: dict[int | str, bool] = {}
        pending: list[int | str] = [*self.leaders(job), *self._outside.get(job, ())]
        for leader in pending:
            if leader not in found:
                found[leader] = isinstance(leader, str) or not self.jobs[leader].ready
                if isinstance(leader, int) and not found[leader]:
                    pending += [*self.leaders(leader), *self._outside.get(leader, ())]
        return [leader for leader, finished in found.items() if finished]

    def loopback_of(self, job: int) -> int:
        """The same number for a service and all who need it."""
        root = job
        while root in self._loopbacks:
            root = self._loopbacks[root]
        while job != root:
            self._loopbacks[job], job = root, self._loopbacks[job]
        return root

    def _in_order(self) -> list[int]:
        try:
            return list(TopologicalSorter(self._leaders).static_order())
        except CycleError as error:
            names = [quoted(self.jobs[job].name, 40) for job in reversed(error.args[1])]
            shown = " after ".join(names[:_CYCLE_SHOWN]) + " after …" * (len(names) > _CYCLE_SHOWN)
            raise MurError("E-ARG-001", f"the jobs form a cycle: {shown}", "remove one `after`") from None

    def _link_services(self, order: Iterable[int]) -> None:
        links = 0
        for job in order:
            needed: dict[int, None] = {}
            for leader in self.leaders(job):
                theirs = (leader,) if self.jobs[leader].ready else self.services(leader)
                links = _counted(links + len(theirs))
                needed |= dict.fromkeys(theirs)
            if needed:
                self._services[job] = tuple(needed)
            for service in needed:
                if (own := self.loopback_of(job)) != (shared := self.loopback_of(service)):
                    self._loopbacks[own] = shared

    def _link_outside(self, order: Iterable[int]) -> None:
        links = 0
        for job in order if self._outside else ():
            names = [*self._outside.get(job, ())]
            for leader in self.leaders(job):
                names += self.outside(leader)
                links = _counted(links + len(self.outside(leader)))
            self._all_outside[job] = tuple(dict.fromkeys(names))


def _counted(links: int) -> int:
    if links > MAX_LINKS:
        what = f"the jobs have more than {MAX_LINKS:,} links to those that they follow"
        raise MurError("E-ARG-005", what, "let many jobs follow one, which follows the rest")
    return links


def _numbers_by_name(jobs: Sequence[JobRequest]) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for number, job in enumerate(jobs):
        if job.name is None:
            continue
        if not (job.name.strip() and len(job.name) <= _NAME_CHARS and job.name.isprintable()):
            remedy = f"use 1 to {_NAME_CHARS} printable characters"
            raise MurError("E-ARG-001", f"jobs[{number}].name {quoted(job.name)} is not a valid name", remedy)
        if numbers.setdefault(job.name, number) != number:
            what = f"duplicate name: jobs {numbers[job.name]} and {number} are both {quoted(job.name)}"
            raise MurError("E-ARG-001", what, "give each job its own name")
    return numbers


def _resolved_leaders(jobs: Sequence[JobRequest]) -> tuple[dict[int, tuple[int, ...]], dict[int, list[str]]]:
    """Those in the call by number, and those of other runs by name."""
    numbers, leaders, outside = _numbers_by_name(jobs), {}, defaultdict(list)
    _counted(sum(len(job.after) for job in jobs))
    for number, job in enumerate(jobs):
        for name in (name for name in dict.fromkeys(job.after) if name not in numbers):
            if "/" not in name:
                remedy = nearest(name, numbers) if numbers else "give that job a `name`"
                raise MurError(
                    "E-ARG-002", f"jobs[{number}].after has the unknown name {quoted(name)}", remedy
                )
            outside[number].append(name)
        if job.after:
            leaders[number] = tuple(numbers[name] for name in dict.fromkeys(job.after) if name in numbers)
    return leaders, outside
