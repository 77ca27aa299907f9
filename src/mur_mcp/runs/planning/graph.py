"""The order among a batch's jobs."""

import re
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.job.seam import Readiness
from mur_mcp.runs.request import JobRequest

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
    remedy = f'write "port:5432", or "output:TEXT" with up to {_READY_CHARS} characters of one line'
    raise MurError("E-ARG-001", f"bad ready {quoted(ready)}", remedy)


class JobGraph:
    """Who follows whom, by job number. Making one refuses bad names and cycles."""

    def __init__(self, jobs: Sequence[JobRequest]) -> None:
        self.jobs = jobs
        # Only jobs that follow another have an entry.
        self._leaders = _resolved_leaders(jobs)
        self._services: dict[int, tuple[int, ...]] = {}
        self._loopbacks: dict[int, int] = {}
        for job in jobs:
            if job.ready is not None:
                readiness(job.ready)
        order = self._in_order()
        if any(job.ready for job in jobs):
            self._link_services(order)

    def leaders(self, job: int) -> tuple[int, ...]:
        return self._leaders.get(job, ())

    def services(self, job: int) -> tuple[int, ...]:
        """Those that it follows, even through other jobs: tests after a migration need its database."""
        return self._services.get(job, ())

    def waits_for(self, job: int) -> tuple[int, ...]:
        leaders, services = self.leaders(job), self.services(job)
        return tuple(dict.fromkeys((*leaders, *services))) if services else leaders

    def finished_leaders(self, job: int) -> list[int]:
        """The jobs whose results it builds on. A service has none yet, so its own leaders stand for it."""
        found, pending = {}, list(self.leaders(job))
        for leader in pending:
            if leader not in found:
                found[leader] = not self.jobs[leader].ready
                pending += () if found[leader] else self.leaders(leader)
        return [leader for leader, finished in found.items() if finished]

    def loopback_of(self, job: int) -> int:
        """The same number for a service and all who need it."""
        root = job
        while root in self._loopbacks:
            root = self._loopbacks[root]
        while job != root:
            self._loopbacks[job], job = root, self._loopbacks[job]
        return root

    def _in_order(self) -> Iterable[int]:
        if all(max(leaders) < job for job, leaders in self._leaders.items()):
            return self._leaders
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


def _resolved_leaders(jobs: Sequence[JobRequest]) -> dict[int, tuple[int, ...]]:
    numbers, leaders = _numbers_by_name(jobs), {}
    _counted(sum(len(job.after) for job in jobs))
    for number, job in enumerate(jobs):
        for name in job.after:
            if name not in numbers:
                remedy = nearest(name, numbers) if numbers else "give that job a `name`"
                raise MurError(
                    "E-ARG-002", f"jobs[{number}].after has the unknown name {quoted(name)}", remedy
                )
        if job.after:
            leaders[number] = tuple(numbers[name] for name in dict.fromkeys(job.after))
    return leaders
