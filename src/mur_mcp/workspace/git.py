"""Running git so that nothing a job could have written is executed.

A job with a `cwd` can write that repository's config and hooks. So files are only ever read through a
scratch git folder of ours, with settings that we chose, and the repository itself is used for plumbing
that runs no programs.
"""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from mur_mcp.errors import MurError
from mur_mcp.workspace.store import checkpoint

_TIMEOUT_SECS = 600
# What is ignored in a folder outside git, beside what its own .gitignore files name.
USUAL_IGNORES = Path(__file__).with_name("usual.gitignore")
_INERT = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false")
_USERS_CONFIG = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_NO_CONFIG = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
_ALWAYS = {"GIT_ALLOW_PROTOCOL": "", "LC_MESSAGES": "C", "LANGUAGE": "C"} | {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "mur-mcp"), ("EMAIL", "mur-mcp@localhost"))
}
# A filter runs as in the user's terminal. In the copy, `./clean.sh` would be the job's script.
_IN_USERS_FOLDER = (
    "unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_CONFIG_COUNT GIT_CONFIG_GLOBAL "
    'GIT_CONFIG_NOSYSTEM; cd "$MUR_PROJECT" || exit; '
)


@dataclass(frozen=True)
class Git:
    """The git command, in one folder."""

    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)

    def run(
        self,
        *args: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        accept: Container[int] = (0,),
    ) -> subprocess.CompletedProcess[bytes]:
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name in _USERS_CONFIG
        }
        try:
            with (
                _as_file(stdin) as given,
                subprocess.Popen(
                    ["git", *_INERT, *args],
                    cwd=self.folder,
                    env=env | _ALWAYS | dict(self.env),
                    stdin=given,
                    stdout=stdout or subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                ) as process,
            ):
                output, errors = _outcome(process)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MurError("E-GIT-001", f"git could not run in {self.folder}: {error}", "check git") from None
        if process.returncode not in accept:
            problem = " ".join(errors.decode(errors="replace").split()) or f"status {process.returncode}"
            raise MurError("E-GIT-001", f"git {args[0]} failed: {problem[-300:]}")
        return subprocess.CompletedProcess(args, process.returncode, output or b"")

    def __call__(self, *args: str, stdin: bytes = b"", accept: Container[int] = (0,)) -> str:
        return os.fsdecode(self.run(*args, stdin=stdin, accept=accept).stdout).removesuffix("\n")

    def fields(self, *args: str, given: Iterable[str] = (), accept: Container[int] = (0,)) -> list[str]:
        """For a command that reads and writes with -z."""
        stdin = os.fsencode("".join(f"{each}\0" for each in given))
        return os.fsdecode(self.run(*args, stdin=stdin, accept=accept).stdout).split("\0")[:-1]

    def commit_of(self, name: str) -> str | None:
        return self("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}", accept=(0, 1)) or None

    def ignored_among(self, paths: Iterable[str]) -> list[str]:
        # The ./ keeps a leading colon from being read as magic.
        if not (given := [f"./{path}" for path in paths]):
            return []
        found = self.fields("check-ignore", "--no-index", "-z", "--stdin", given=given, accept=(0, 1))
        return [path[2:] for path in found]


@contextmanager
def _as_file(content: bytes | IO[bytes]) -> Iterator[IO[bytes] | int]:
    if not isinstance(content, bytes):
        yield content
    elif not content:
        yield subprocess.DEVNULL
    else:
        with tempfile.TemporaryFile() as file:
            file.write(content)
            file.seek(0)
            yield file


def _outcome(process: subprocess.Popen[bytes]) -> tuple[bytes, bytes]:
    give_up = time.monotonic() + _TIMEOUT_SECS
    try:
        while time.monotonic() < give_up:
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.05)
            checkpoint()
        raise subprocess.TimeoutExpired("git", _TIMEOUT_SECS)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise


def c_quoted(path: str) -> bytes:
    """As git reads a path where it has no -z."""
    return b'"%s"' % os.fsencode(path).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")


def git_without_repository(folder: Path) -> Git:
    return Git(folder, _NO_CONFIG | {"GIT_DIR": os.devnull})


@dataclass(frozen=True)
class Repository:
    """A project's folder and its git folder. With no `object_format`, it is a folder outside git."""

    top: Path
    common_dir: Path
    object_format: str
    # A linked worktree's own part of the git folder.
    own_dir: Path | None = None

    @classmethod
    def around(cls, cwd: Path) -> "Repository":
        asked = ("--show-toplevel", "--git-common-dir", "--show-object-format", "--git-dir")
        ask = partial(Git(cwd), "rev-parse", "--path-format=absolute")
        # One at a time only if a path holds a line break.
        if len(answers := ask(*asked).split("\n")) != len(asked):
            answers = [ask(each) for each in asked]
        top, common_dir, object_format, git_dir = answers
        # core.worktree, which a job could have set, can name any folder.
        if not cwd.is_relative_to(top) or not Path(top, ".git").exists():
            raise MurError("E-GIT-001", f"the repository at {cwd} has its files elsewhere, in {top}")
        own_dir = None if git_dir == common_dir else Path(git_dir)
        return cls(Path(top), Path(common_dir), object_format, own_dir)

    @classmethod
    def for_copy(cls, cwd: Path) -> "Repository":
        """The whole repository, unless it only happens to lie around `cwd`."""
        try:
            repository = cls.around(cwd)
        except MurError:
            Git(cwd)("--version")
            return cls.absent(cwd)
        is_home = Path.home().resolve().is_relative_to(repository.top)
        if repository.top == cwd or not (is_home or Git(cwd)("check-ignore", ".", accept=(0, 1))):
            return repository
        return cls.absent(cwd)

    @classmethod
    def absent(cls, folder: Path) -> "Repository":
        return cls(folder, folder / ".git", "")

    @property
    def exists(self) -> bool:
        return bool(self.object_format)

    @property
    def git_dir(self) -> Path:
        return self.own_dir or self.common_dir

    @property
    def git(self) -> Git:
        return Git(self.top)

    @contextmanager
    def scratch(
        self, files: Path, within: Path, settings: Mapping[str, str], *, users_index: bool = False
    ) -> Iterator[Git]:
        """Git on `files` with an index of its own and only `settings`, keeping objects in this repository."""
        with tempfile.TemporaryDirectory(prefix="git-", dir=within) as made:
            git_dir = Path(made)
            _init(git_dir, self.object_format or "sha1")
            env = _NO_CONFIG | {"GIT_DIR": made, "GIT_WORK_TREE": str(files), "MUR_PROJECT": str(self.top)}
            if self.exists:
                self._lend(git_dir, users_index)
            if self.exists and (self.common_dir / "objects").is_dir():
                env["GIT_OBJECT_DIRECTORY"] = str(self.common_dir / "objects")
            yield Git(files, env | _config_variables(settings))

    def _lend(self, git_dir: Path, users_index: bool) -> None:
        lent = {name: self.common_dir / name for name in ("shallow", "info/exclude", "info/attributes")}
        if users_index:
            lent |= {
                file.name: file for file in (self.git_dir / "index", *self.git_dir.glob("sharedindex.*"))
            }
        for name, file in lent.items():
            if file.is_file():
                # With its time, by which git knows the entries that it cannot trust.
                shutil.copy2(file, git_dir / name)


@dataclass(frozen=True)
class Checkout:
    """A repository in a project, as it was: the project's own, a submodule, or one that just lies there."""

    repository: Repository
    # The user's config keys that are safe to give git.
    settings: dict[str, str]
    warnings: tuple[str, ...] = ()
    # For a branch: HEAD with the user's uncommitted changes, and a content that packs what HEAD lacks of it.
    commit: str = ""
    pack: str = ""
    submodules: tuple[str, ...] = ()

    def git_on(self, files: Path, within: Path, *, users_index: bool = False) -> AbstractContextManager[Git]:
        return self.repository.scratch(files, within, self.settings, users_index=users_index)

    def ignored(self, within: Path) -> tuple[list[str], list[str]]:
        """The outermost ignored paths, and of those the folders in which a new file would be ignored too."""
        with self.git_on(self.repository.top, within, users_index=True) as git:
            found = git.fields("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
            probes = git.ignored_among(f"{path}any new file" for path in found if path.endswith("/"))
        return [path.removesuffix("/") for path in found], [probe.rpartition("/")[0] for probe in probes]


def _init(git_dir: Path, object_format: str) -> None:
    for name in ("objects", "refs", "info"):
        (git_dir / name).mkdir()
    (git_dir / "HEAD").write_text("ref: refs/heads/scratch\n")
    config = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {object_format}\n"
    (git_dir / "config").write_text(config)


def _config_variables(settings: Mapping[str, str]) -> dict[str, str]:
    config = dict(settings)
    for key, command in settings.items():
        if key.startswith("filter.") and key.endswith((".clean", ".process")) and command:
            config[key] = _IN_USERS_FOLDER + command
            # Otherwise git would store the unfiltered text when the filter fails.
            config[f"{key.rpartition('.')[0]}.required"] = "true"
    variables = {"GIT_CONFIG_COUNT": str(len(config))}
    for number, (key, value) in enumerate(config.items()):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables
