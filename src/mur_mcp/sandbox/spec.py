"""What a sandbox is asked to be, and what it reports afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from mur_mcp.config.capabilities import Capabilities


@dataclass(frozen=True)
class View:
    """Shows the folder `source` at the path `at`. With `upper`, writes go there and `source` is spared."""

    at: Path
    source: Path
    upper: Path | None = None


@dataclass(frozen=True)
class SandboxSpec:
    """A capsule's grants, with the folders and settings of one job."""

    # The capsule's. Package caches are kept under it, so that one capsule cannot poison another's.
    name: str
    capabilities: Capabilities
    work: Path
    home: Path
    tmp: Path
    starts_processes: bool = True
    # These stay read-only inside a `write` path, and reopen a part of a `closed` one.
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # Variables that hold a model's key; no grant passes them.
    withheld: frozenset[str] = frozenset()
    # Seconds between SIGTERM and SIGKILL.
    stop_grace: float = 3
    # Takes the writes to /tmp and /var/tmp. Jobs may share one. Absent: a folder beside `home`.
    tmp_layer: Path | None = None
    # Jobs with the same key share a private loopback.
    loopback: str | None = None
    closed: tuple[Path, ...] = ()
    # A later one covers an earlier one.
    views: tuple[View, ...] = ()


@dataclass(frozen=True)
class Aftermath:
    """What a job's processes used and left, known once they are gone."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    # Processes that were still running when the job's commands had ended.
    killed_leftovers: int = 0
    denied_hosts: tuple[str, ...] = ()
    wrote_tmp: bool = False


@lru_cache
def tmp_layer_files(layer: Path, folder: str = "/tmp") -> Path:
    """Where the files lie that jobs wrote to /tmp, or to /var/tmp."""
    return layer / folder[1:].replace("/", "-")
