"""Running git so that nothing a job could have written is executed.

A job with a `cwd` can write that repository's config and hooks. So files are only ever read and written
through a scratch git folder of ours that borrows the repository's objects, and the repository itself is
used for plumbing that runs no programs.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mur_mcp.errors import MurError

_TIMEOUT_SECS = 600
_INERT = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", "-c", "protocol.allow=never")
_NO_CONFIG = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
_AUTHOR = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "mur-mcp"), ("EMAIL", "mur-mcp@localhost"))
}


@dataclass(frozen=True)
class Git:
    folder: Path
    env: tuple[tuple[str, str], ...] = ()

    def __call__(self, *args: str, accept: tuple[int, ...] = (0,)) -> str:
        env = {
            name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "XDG_CONFIG_HOME")
        }
        try:
            done = subprocess.run(
                ["git", *_INERT, *args],
                cwd=self.folder,
                env=env | _AUTHOR | dict(self.env),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MurError("E-GIT-001", f"git could not run in {self.folder}: {error}", "check git") from None
        if done.returncode not in accept:
            problem = (
                " ".join(done.stderr.decode(errors="replace").split())[-300:] or f"status {done.returncode}"
            )
            raise MurError("E-GIT-001", f"git {args[0]} failed in {self.folder}: {problem}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def commit_of(self, name: str) -> str | None:
        return self("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}", accept=(0, 1)) or None


@dataclass(frozen=True)
class Repository:
    top: Path
    common_dir: Path
    object_format: str

    @classmethod
    def around(cls, cwd: Path) -> "Repository":
        asked = ("--path-format=absolute", "--show-toplevel", "--git-common-dir", "--show-object-format")
        top, common_dir, object_format = Git(cwd)("rev-parse", *asked).split("\n")
        # core.worktree, which a job could have set, can name any folder.
        if not cwd.is_relative_to(top) or not Path(top, ".git").exists():
            raise MurError("E-GIT-001", f"the repository at {cwd} has its files elsewhere, in {top}")
        return cls(Path(top), Path(common_dir), object_format)

    @property
    def git(self) -> Git:
        return Git(self.top)

    def init_borrower(self, folder: Path, *, bare: bool) -> None:
        """Makes an empty repository that sees this one's objects and ignores what this one does."""
        options = ("--quiet", "--template=", f"--object-format={self.object_format}", *["--bare"] * bare)
        Git(folder, tuple(_NO_CONFIG.items()))("init", *options)
        git_dir = folder if bare else folder / ".git"
        (git_dir / "objects/info/alternates").write_bytes(os.fsencode(self.common_dir / "objects") + b"\n")
        (git_dir / "info").mkdir()
        for name in ("shallow", "info/exclude"):
            if (self.common_dir / name).is_file():
                shutil.copyfile(self.common_dir / name, git_dir / name)

    @contextmanager
    def scratch(self, files: Path, within: Path) -> Iterator[Git]:
        """Git on `files`, with its own index and no configuration, storing objects in this repository."""
        with tempfile.TemporaryDirectory(prefix="git-", dir=within) as git_dir:
            self.init_borrower(Path(git_dir), bare=True)
            places = {
                "GIT_DIR": git_dir,
                "GIT_WORK_TREE": str(files),
                "GIT_OBJECT_DIRECTORY": str(self.common_dir / "objects"),
            }
            git = Git(files, tuple((places | _NO_CONFIG).items()))
            if ignored := self.git("config", "--path", "core.excludesFile", accept=(0, 1)):
                git("config", "core.excludesFile", ignored)
            yield git
