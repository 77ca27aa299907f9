"""The Python API: start a run, wait for it, read it, cancel it, apply or undo its changes."""

import math
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mur_mcp.config.home import Home
from mur_mcp.errors import first_error
from mur_mcp.mcp.arguments import ParallelJobs, parse, with_absolute_paths
from mur_mcp.records.logs import shown_blocks
from mur_mcp.runs.logs import Log, Query
from mur_mcp.runs.replies.types import AppliedChanges, Status
from mur_mcp.runs.supervisor import Supervisor, open_supervisor


@dataclass(frozen=True)
class Run:
    """A run in the store, whichever process owns it. A job is named by its number or its name."""

    id: str
    _supervisor: Supervisor

    async def wait(self, seconds: float = math.inf) -> Status:
        """Its status, once it has ended or cannot go on by itself, or after `seconds`."""
        return await self._supervisor.status(self.id, seconds)

    async def read(self, job: int | str = 0) -> str:
        """A job's output so far: at most 16 MiB."""
        log = await Log.find(self._supervisor.store, Query(self.id, job))
        with log.open() as file:
            return await self._supervisor.machine.in_thread("".join, shown_blocks(file))

    async def cancel(self, job: int | str | None = None) -> Status:
        """Stops the run, or one job, and returns once its processes are gone."""
        return await self._supervisor.cancel(self.id, job)

    async def apply(
        self, job: int | str | None = None, *, attempt: int | None = None, paths: Sequence[str] | None = None
    ) -> AppliedChanges:
        """Merges an isolated job's changes into the project, or redoes what was undone."""
        return await self._supervisor.apply(self.id, job, attempt=attempt, paths=_listed(paths))

    async def undo(
        self, job: int | str | None = None, *, attempt: int | None = None, paths: Sequence[str] | None = None
    ) -> AppliedChanges:
        """Takes back what a job, or the whole run, changed in place, or the apply of an isolated one."""
        return await self._supervisor.undo(self.id, job, attempt=attempt, paths=_listed(paths))


def _listed(paths: Sequence[str] | None) -> Sequence[str] | None:
    return [paths] if isinstance(paths, str) else paths


class Runs:
    """Starts and finds runs, with the authority of the operator, as the command line does."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    async def start(
        self, jobs: Sequence[str | Mapping[str, Any]], *, cwd: str | Path | None = None, **options: Any
    ) -> Run:
        """A job is a task, or as in parallel_jobs. `options` are that tool's other arguments."""
        jobs = [jobs] if isinstance(jobs, str) else jobs
        described = [{"description": job} if isinstance(job, str) else dict(job) for job in jobs]
        options |= {"grants": with_absolute_paths(options["grants"])} if options.get("grants") else {}
        given = parse(ParallelJobs, {"jobs": described, "cwd": cwd and os.path.abspath(cwd), **options})
        request = self._supervisor.request(**given.options)
        return self.find((await self._supervisor.dispatch(request, given.batch, given.run_id))["run_id"])

    def find(self, run_id: str) -> Run:
        return Run(self._supervisor.store.run(run_id).id, self._supervisor)


@asynccontextmanager
async def open_runs(home: str | Path | None = None) -> AsyncIterator[Runs]:
    """`home` stands for $MUR_HOME. The runs that this block starts end with it."""
    place = Home(Path(home).expanduser().resolve()) if home else Home.from_environment()
    with first_error():
        async with open_supervisor(place, "cli") as supervisor:
            yield Runs(supervisor)
