"""What a sandbox is asked to be, and what it reports afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mur_mcp.config.capabilities import Capabilities


@dataclass(frozen=True)
class ReadOnly:
    """The job may read `at`, and may not change it even where it lies in a writable folder."""

    at: Path


@dataclass(frozen=True)
class Writable:
    """The job may read and change `at`."""

    at: Path


@dataclass(frozen=True)
class Closed:
    """The job may do nothing at `at`, but for the paths within it that other mounts open."""

    at: Path


@dataclass(frozen=True)
class Bind:
    """The job finds the host's folder `source` at `at`. It needs a back end that `can_remap`."""

    at: Path
    source: Path


@dataclass(frozen=True)
class Overlay:
    """As `Bind`, but writes go to `upper`, and `source` is spared. The kernel also takes `upper`.work."""

    at: Path
    source: Path
    upper: Path


# Paths are absolute and free of links. The longest `at` decides, and of equal ones the last.
Mount = ReadOnly | Writable | Closed | Bind | Overlay


View = Bind | Overlay


@dataclass(frozen=True)
class SandboxSpec:
    """A capsule's grants, with the folders and settings of one job."""

    # The capsule's. Package caches are kept under it, so that one capsule cannot poison another's.
    name: str
    capabilities: Capabilities
    work: Path
    home: Path
    tmp: Path
    # Takes the writes to /tmp and /var/tmp. Jobs may share one.
    tmp_layer: Path
    starts_processes: bool = True
    env: Mapping[str, str] = field(default_factory=dict)
    # Variables that hold a model's key; no grant passes them.
    withheld: frozenset[str] = frozenset()
    # Seconds between SIGTERM and SIGKILL.
    stop_grace: float = 3
    # Jobs with the same key share a private loopback.
    loopback: str | None = None
    mounts: tuple[Mount, ...] = ()
    # The top of the user's own folder that the job works on, in place or in a copy. None for a scratch job.
    project: Path | None = None
    # Where the job finds its copy of `project`, if it has one. That is `project` itself under a `Bind`.
    copy: Path | None = None

    @property
    def views(self) -> list[View]:
        """The mounts that show a job other files than the host has at a path."""
        return [mount for mount in self.mounts if isinstance(mount, View)]


@dataclass(frozen=True)
class Aftermath:
    """What a job's processes used and left, known once they are gone."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    # Processes that were still running when the job's commands had ended.
    killed_leftovers: int = 0
    denied_hosts: tuple[str, ...] = ()
    wrote_tmp: bool = False


def tmp_layer_files(layer: Path, folder: str = "/tmp") -> Path:
    """Where the files lie that jobs wrote to /tmp, or to /var/tmp."""
    return layer / folder[1:].replace("/", "-")
