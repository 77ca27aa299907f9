"""Where things live under $MUR_HOME."""

import errno
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mur_mcp.errors import MurError, storage_error

PACKAGE = Path(__file__).resolve().parent.parent
# The wheel carries the checkout's capsules/ inside the package.
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent.parent / "capsules"
_LEAST_FREE_BYTES = 1 << 20


@dataclass(frozen=True)
class Home:
    """The paths of one $MUR_HOME."""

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
    def grants(self) -> Path:
        return self.private / "grants.json"

    @cached_property
    def log(self) -> Path:
        return self.private / "server.log"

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

    def require_room(self) -> None:
        """Refuses a disk on which a job's records could not be kept."""
        disk = os.statvfs(
            next(folder for folder in (self.runs, *self.runs.parents) if os.path.exists(folder))
        )
        if disk.f_flag & os.ST_RDONLY:
            raise storage_error(OSError(errno.EROFS, "its disk is read-only"), self.private)
        if disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES or (disk.f_files and not disk.f_favail):
            raise MurError("E-STO-004", f"the disk that holds {self.private} is full")
