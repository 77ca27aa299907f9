"""Where jobs run."""

from typing import Protocol

from mur_mcp.config.capsule import Capsule
from mur_mcp.session.admission import admit
from mur_mcp.session.job import run_job
from mur_mcp.session.machine import Machine
from mur_mcp.session.seam import JobHost, JobSpec


class Executor(Protocol):
    async def admit(self, capsule: Capsule) -> list[str]:
        """Raises if the capsule cannot start; else returns the warnings for its handle."""

    async def run(self, spec: JobSpec, host: JobHost) -> None:
        """Emits the job's events to `host`, a Settlement last, and leaves its records in `spec.folder`."""


class InProcess:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    async def admit(self, capsule: Capsule) -> list[str]:
        return await admit(self._machine, capsule)

    async def run(self, spec: JobSpec, host: JobHost) -> None:
        await run_job(spec, host, self._machine)
