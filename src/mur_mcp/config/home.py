"""Where things live under $MUR_HOME."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
# The wheel carries the checkout's capsules/ inside the package.
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent.parent / "capsules"


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(Path(os.environ.get("MUR_HOME") or "~/.mur").expanduser().resolve())

    @cached_property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @cached_property
    def models(self) -> Path:
        return self.root / "models.yaml"

    @cached_property
    def private(self) -> Path:
        return self.root / "mcp"

    @cached_property
    def store(self) -> Path:
        return self.private / "store.sqlite3"

    @cached_property
    def runs(self) -> Path:
        return self.private / "runs"

    @cached_property
    def artifacts(self) -> Path:
        return self.private / "artifacts"

    def create_private(self) -> None:
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.private.chmod(0o700)
        self.runs.mkdir(exist_ok=True)
