"""Running git so that nothing a job could have written is executed.

A job with a `cwd` can write that repository's config and hooks. So files are only ever read through a
scratch git folder of ours, with settings that we chose, and the repository itself is used for plumbing
that runs no programs.
"""

import os
import re
import shlex
import shutil
import signal
import stat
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
from mur_mcp.files import Opener, holds_home, is_closed
from mur_mcp.workspace.store import checkpoint, open_file

WATCHED_REFS = ("refs/heads", "refs/tags", "refs/stash")
_TIMEOUT_SECS = 600
_HARMLESS = re.compile(
    r"core\.(autocrlf|eol|filemode|symlinks|ignorecase|precomposeunicode|attributesfile|excludesfile"
    r"|checkroundtripencoding|sharedrepository|trustctime|checkstat)"
)
_INCLUDED = re.compile(r'(?im)^\s*(?:\[include.*\])?\s*path\s*=\s*"?([^"\n#;]*[^"\s#;])')
_MOST_CONTROL_BYTES = 16 << 20
# What is ignored in a folder outside git, beside what its own .gitignore files name.
_USUAL_IGNORES = Path(__file__).with_name("usual.gitignore")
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

    def config(self, *options: str, source: str = "--show-scope") -> list[tuple[str, str, str]]:
        """Where each setting comes from, its key and its value."""
        fields = self.fields("config", "--list", "-z", source, *options)
        parted = (field.partition("\n") for field in fields[1::2])
        return [
            (where, key, value if has_value else "true")
            for where, (key, has_value, value) in zip(fields[::2], parted, strict=True)
        ]

    def refs(self, *patterns: str) -> dict[str, str]:
        """With "HEAD", which is a branch's name or a commit. Empty outside a repository."""
        listed = self(
            "for-each-ref", "--format=%(HEAD)%(refname) %(objectname)", *patterns, accept=range(256)
        )
        lines = listed.split("\n") if listed else []
        refs = {name: commit for name, _, commit in (line[1:].partition(" ") for line in lines)}
        head = next((line[1:].partition(" ")[0] for line in lines if line[0] == "*"), None)
        head = head or self("rev-parse", "--quiet", "--verify", "HEAD", accept=range(256))
        return refs | {"HEAD": head} if head else refs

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
        is_home = holds_home(repository.top)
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
    # For a branch: HEAD with the user's uncommitted changes, and a content that packs what HEAD lacks of it.
    commit: str = ""
    pack: str = ""
    submodules: tuple[str, ...] = ()

    @classmethod
    def of(cls, repository: Repository) -> "Checkout":
        """Without the user's filters, which are programs."""
        if not repository.exists:
            return cls(repository, {"core.excludesfile": str(_USUAL_IGNORES)})
        return cls(repository, {key: v for _, key, v in repository.git.config() if _HARMLESS.fullmatch(key)})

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


# By real path, the mode and the text of a file, or the mode and the target of a link.
ControlFiles = dict[str, tuple[int, str]]
_NO_OPENER = Opener()
_FEW_CONTROL_FILES = 10


def read_control_file(path: str) -> tuple[int, str] | None:
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            return stat.S_IFLNK, os.readlink(path)
        with open_file(path) as file:
            size = os.fstat(file.fileno()).st_size
            return mode, os.fsdecode(file.read(min(size, _MOST_CONTROL_BYTES)))
    return None


def leads_to(path: str, found: tuple[int, str]) -> str:
    """The folder that a `.git` or a `commondir` names."""
    return os.path.realpath(Path(path).parent / found[1].removeprefix("gitdir: ").rstrip("\r\n").strip("\0"))


def _inside(folder: str, opener: Opener) -> list[str]:
    opener.open(folder)
    with suppress(OSError):
        return [] if os.path.islink(folder) else [f"{folder}/{name}" for name in os.listdir(folder)]
    return []


def hooks_in(folder: str, opener: Opener = _NO_OPENER) -> ControlFiles:
    files, pending = {}, [folder]
    while pending:
        if not (path := pending.pop()).endswith(".sample"):
            pending += _inside(path, opener)
            if found := read_control_file(path):
                files[path] = found
    return files


def control_files(tops: Iterable[str], opener: Opener = _NO_OPENER) -> tuple[ControlFiles, list[str]]:
    """All that tells git what to run in these repositories, and their git folders, submodules' included."""
    files: ControlFiles = {}
    git_dirs, pending, configs = list[str](), [f"{top}/.git" for top in tops], []
    while pending:
        opener.open(path := pending.pop())
        if pointer := read_control_file(path):
            files[path] = pointer
            opener.open(path := leads_to(path, pointer))
        if path in git_dirs or not os.path.isdir(path):
            continue
        if not os.path.lexists(f"{path}/HEAD") and not os.path.lexists(f"{path}/config"):
            # A submodule's name can hold slashes.
            if "/modules/" in path and not pointer:
                pending += filter(os.path.isdir, _inside(path, opener))
            continue
        git_dirs.append(path)
        files |= hooks_in(f"{path}/hooks", opener)
        configs += [f"{path}/config", f"{path}/config.worktree"]
        pending += [
            f"{path}/commondir",
            *_inside(f"{path}/worktrees", opener),
            *_inside(f"{path}/modules", opener),
        ]
    while configs:
        opener.open(path := configs.pop())
        if path not in files and (found := read_control_file(path)):
            files[path] = mode, text = found
            named = [text] if mode == stat.S_IFLNK else _INCLUDED.findall(text) * ("[include" in text.lower())
            configs += [os.path.realpath(Path(path).parent / os.path.expanduser(each)) for each in named]
    for path in files.keys() & opener.opened.keys():
        files[path] = opener.true_mode(os.lstat(path)), files[path][1]
    return files, git_dirs


def project_of(cwd: Path) -> Path:
    """The nearest folder with a `.git`, unless that is the home folder or lies above it."""
    top = next((folder for folder in (cwd, *cwd.parents) if os.path.lexists(folder / ".git")), cwd)
    return cwd if top != cwd and holds_home(top) else top


def is_repository(top: str) -> bool:
    """A `.git` folder alone is none: a removal may have left its guarded entries behind."""
    return os.path.isfile(f"{top}/.git") or os.path.lexists(f"{top}/.git/HEAD")


def moved_refs(folder: Path, before: dict[str, str]) -> list[str]:
    """Says which refs are not as they were, with a command that puts them back and touches no file."""
    git = Git(folder)
    if not before or (after := git.refs(*WATCHED_REFS)) == before:
        return []
    # HEAD may name a branch.
    tips = {name: before.get(old, old) for name, old in before.items()}
    answers = git("cat-file", "--batch-check", stdin="\n".join(tips.values()).encode(), accept=range(256))
    missing = {line.removesuffix(" missing") for line in answers.split("\n")}
    # A stash that has only been covered by a newer one is still there.
    stashes = git("rev-list", "-g", "refs/stash", accept=range(256)) if "refs/stash" in before else ""
    commands, lost, head = {}, [], before.get("HEAD", "")
    for name, old in sorted(before.items()):
        if tips[name] in missing:
            lost.append(name)
        elif name == "refs/stash" and old not in stashes:
            commands[name] = f"git stash store {old}"
        elif name != "refs/stash" and after.get(name) != old:
            verb = "symbolic-ref" if old.startswith("refs/") else "update-ref --no-deref"
            commands[name] = f"git {verb} {shlex.join((name, old))}"
    notes = []
    if lost:
        notes.append(f"undo does not cover the commits of {_short(lost)}: they are gone from {folder}")
    if commands:
        restore = " && ".join(
            [*commands.values(), *["git reset -q"] * bool({"HEAD", head} & commands.keys())]
        )
        moved = f"{_short(list(commands))} moved while the job ran, and undo moves no ref"
        notes.append(f"{moved}; to restore, run in {folder}: {restore}")
    return notes


def _short(refs: list[str]) -> str:
    return ", ".join(name.removeprefix("refs/").removeprefix("heads/") for name in refs[:6])


@dataclass
class Guard:
    """Git's hooks and config as the user had them, kept for as long as jobs can write there."""

    # The folder of the record that it belongs to.
    owner: Path
    writable: tuple[Path, ...]
    tops: list[str]
    files: ControlFiles = field(default_factory=dict)
    # By git folder: where a sandbox may keep the jobs' own hooks and config, and the real ones' inodes.
    private: dict[str, tuple[Path, tuple[int, int]]] = field(default_factory=dict)
    # What had to be opened to read `files`.
    closed: tuple[str, ...] = ()

    def covers(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{root}/") for root in self.writable)

    def now(self, opener: Opener) -> tuple[ControlFiles, list[str]]:
        files, git_dirs = control_files(self.tops, opener)
        return {path: found for path, found in files.items() if self.covers(path)}, git_dirs

    def closed_since(self, opener: Opener) -> set[str]:
        """The git folders, and the folders in them, that jobs have closed to the user."""
        closed = (path for path, found in opener.opened.items() if is_closed(found.st_mode))
        return {path for path in closed if "/.git/" in f"{path}/" and os.path.isdir(path)} - set(self.closed)

    def is_plainly_undisturbed(self) -> bool:
        """For the event loop, where looking at a few files costs less than a thread does."""
        with Opener(*self.writable) as opener:
            return len(self.files) <= _FEW_CONTROL_FILES and not self.is_disturbed(opener)

    def is_disturbed(self, opener: Opener) -> bool:
        if self.now(opener)[0] != self.files:
            return True
        for git_dir, (private, _) in self.private.items():
            if own := hooks_in(str(private)):
                config, before = own.pop(f"{private}/.config", None), read_control_file(f"{private}.before")
                hooks = {
                    f"{git_dir}/hooks{path.removeprefix(str(private))}": each for path, each in own.items()
                }
                if (config and config[1]) != (before and before[1]) or hooks != hooks_in(f"{git_dir}/hooks"):
                    return True
        return False


def inodes(git_dir: str) -> tuple[int, int]:
    with suppress(OSError):
        return os.lstat(git_dir).st_ino, os.lstat(f"{git_dir}/config").st_ino
    return 0, 0
