"""What was found out about a call before any of its jobs started."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.catalog import Catalog
from mur_mcp.config.fleet import Fleet
from mur_mcp.config.limits import Bound, InForce
from mur_mcp.job.seam import Secrets
from mur_mcp.runs.executor import Executor
from mur_mcp.runs.request import JobRequest, RunRequest

CHECK_CAPSULE = "shell"


@dataclass(frozen=True)
class Plan:
    """One caller's call, checked against that caller's authority. Every attempt runs under one."""

    run_id: str
    request: RunRequest
    catalog: Catalog
    executor: Executor
    capsules: Mapping[str, Capsule]
    # For a batch, each capsule's own; a fleet's members all have the fleet's.
    bounds: Mapping[str, InForce]
    # For the capsules that bound what each of their jobs may spend.
    job_costs: Mapping[str, Bound]
    run_cost: Bound
    fleet: Fleet | None
    cwds: Mapping[str, Path]
    # For each of them, the parts of its git repository that lie outside it.
    git_folders: Mapping[Path, tuple[Path, ...]]
    secrets: Secrets
    warnings: list[str]

    @property
    def billable(self) -> bool:
        return any(capsule.billable or capsule.may_run_fleets for capsule in self.capsules.values())

    def covers(self, job: JobRequest) -> bool:
        return job.agent in self.capsules and (job.cwd is None or job.cwd in self.cwds)
