"""What a sandbox is asked to be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mur_mcp.config.capabilities import Capabilities


@dataclass(frozen=True)
class SandboxSpec:
    # The capsule's. Package caches are kept under it, so that one capsule cannot poison another's.
    name: str
    capabilities: Capabilities
    work: Path
    home: Path
    tmp: Path
    starts_processes: bool = True
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # Variables that hold a model's key; no grant passes them.
    withheld: frozenset[str] = frozenset()
