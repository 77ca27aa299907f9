"""Where jobs run."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.units import format_size
from mur_mcp.errors import Refusal, warning
from mur_mcp.job.admission import admit
from mur_mcp.job.job import run_job
from mur_mcp.job.machine import Machine
from mur_mcp.job.sandboxing import effective_capabilities
from mur_mcp.job.seam import JobHost, JobSpec
from mur_mcp.runs.request import JobRequest, RunRequest


class Executor(Protocol):
    """A place to run jobs."""

    async def admit(self, capsule: Capsule) -> list[str]:
        """Raises if the capsule cannot start; else returns the warnings for its handle."""

    async def admit_call(
        self, request: RunRequest, jobs: Sequence[JobRequest], capsules: Iterable[Capsule]
    ) -> list[str]:
        """The same for what a call asks beyond its capsules."""

    async def run(self, spec: JobSpec, host: JobHost) -> None:
        """Emits the job's events to `host`, a Settlement last, and leaves its records in `spec.folder`."""


class InProcess:
    """Runs jobs on this machine."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    async def admit(self, capsule: Capsule) -> list[str]:
        return await admit(self._machine, capsule)

    async def admit_call(
        self, request: RunRequest, jobs: Sequence[JobRequest], capsules: Iterable[Capsule]
    ) -> list[str]:
        warnings = await self._admit_memory(request.memory) if request.memory else []
        for capsule in capsules if request.ports == "private" else ():
            warnings += await admit_private_ports(self._machine, capsule)
        return warnings

    async def run(self, spec: JobSpec, host: JobHost) -> None:
        await run_job(spec, host, self._machine)

    async def _admit_memory(self, size: int) -> list[str]:
        ceiling = await self._machine.host.memory_ceiling()
        if ceiling is None:
            return [warning("W-SEC-010", "`memory` is not enforced, since no cgroup bounds this host's jobs")]
        require_under_ceiling(size, ceiling)
        return []


def require_under_ceiling(size: int, ceiling: int) -> None:
    if size > ceiling:
        what = f"memory {format_size(size)} is above the ceiling of {format_size(ceiling)} for all jobs"
        raise Refusal(what, "ask for less; the operator can raise host.memory_ceiling_bytes")


async def admit_private_ports(machine: Machine, capsule: Capsule) -> list[str]:
    return await machine.host.admit(
        effective_capabilities(capsule), starts_processes=capsule.starts_processes, private_loopback=True
    )
