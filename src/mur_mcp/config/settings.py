"""config.yaml: the operator's settings."""

from typing import Any, Literal

from pydantic import Field

from mur_mcp.config.capabilities import HostPath
from mur_mcp.config.limits import Limits
from mur_mcp.config.units import Count, Duration, Size
from mur_mcp.config.yaml_file import Section


class HostSettings(Section):
    """`host`: how this machine confines and bounds jobs."""

    allow_no_cgroup: bool = False
    # Jobs may run where no back end passes its self-check.
    allow_unconfined: bool = False
    sandbox: Literal["auto", "namespaces", "landlock", "seatbelt"] = "auto"
    # For all of a server's jobs together. Absent: three quarters of what the host gives the server.
    memory_ceiling_bytes: Size | None = None
    workdir_check_interval_secs: Duration = 10
    # For the copies that are kept for later isolated jobs.
    spare_copies_max_bytes: Size = 5 << 30
    # For each project's lasting home, /tmp and caches.
    project_home_max_bytes: Size = 10 << 30


class RunSettings(Section):
    """`runs`: heartbeats, stopping and how long runs are kept."""

    heartbeat_interval_secs: Duration = 30
    heartbeat_stale_after_intervals: Count = 3
    abandon_after: Duration = 15 * 60
    keep: Duration = 14 * 86400
    max_concurrent_jobs: Count = 256
    stop_grace: Duration = 3

    @property
    def stale_after(self) -> float:
        return self.heartbeat_interval_secs * self.heartbeat_stale_after_intervals


class ParallelJobsSettings(Section):
    """`parallel_jobs`: what a calling model may start and approve."""

    targets: tuple[str, ...] | None = None
    allow_yes: bool = False


class FleetRunSettings(Section):
    """`fleet_run`: which fleets may be run, and by which agents."""

    fleets: tuple[str, ...] | None = None
    agents: tuple[str, ...] = ()


class ExecutorSettings(Section):
    """`executor`: where jobs run."""

    ray: str | None = None


class Settings(Section):
    """All of config.yaml."""

    foreign = frozenset({"embedding", "llm"})

    limits: Limits = Field(default_factory=Limits)
    parallel_jobs: ParallelJobsSettings = Field(default_factory=ParallelJobsSettings)
    fleet_run: FleetRunSettings = Field(default_factory=FleetRunSettings)
    # Overrides, merged into the file of that name before it is checked.
    capsules: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    fleets: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    roots: tuple[HostPath, ...] | None = None
    default_model: str | None = None
    runs: RunSettings = Field(default_factory=RunSettings)
    host: HostSettings = Field(default_factory=HostSettings)
    executor: ExecutorSettings = Field(default_factory=ExecutorSettings)
