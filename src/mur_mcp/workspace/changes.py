"""Change sets, their diff, and the record in which a job's folder keeps one."""

import json
import os
import re
import stat
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar

from pydantic import TypeAdapter

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, quoted, warning
from mur_mcp.files import write_whole
from mur_mcp.workspace.git import Checkout, Git, Guard, Repository, c_quoted, control_files
from mur_mcp.workspace.snapshot import (
    LINK,
    UNKEPT,
    Snapshot,
    Version,
    alone,
    is_among,
    is_file,
    is_folder,
    parents,
    same_with_attributes,
)
from mur_mcp.workspace.store import Contents, chunks, short_hash

T = TypeVar("T")

_FORMAT, _VERSION = "mur-mcp changes", 1
_NAMED_PATHS, _MOST_DIFFED_BYTES = 5, 8 << 20
_CACHES = re.compile(r"(^|/)(__pycache__|\.[^/]*_cache|\.DS_Store)(/|$)")
# Files that an editor, a shell or git runs with no further ado, at any depth in a project.
_SETTINGS = (
    *(".mcp.json", ".envrc", ".cursor/mcp.json", ".codex/config.toml", ".gemini/settings.json"),
    *(".vscode/tasks.json", ".vscode/settings.json", ".vscode/mcp.json", ".cursor/hooks.json"),
    *(".claude/settings.json", ".claude/settings.local.json", ".claude/hooks", ".codex/hooks.json"),
    *(".vscode/launch.json", ".zed/tasks.json", ".zed/settings.json", ".devcontainer/devcontainer.json"),
    *(".opencode/plugin", ".opencode/plugins", "opencode.json", "opencode.jsonc", "mise.toml", ".mise.toml"),
)
_HOOKS = (
    *(".husky", ".githooks", ".pre-commit-config.yaml", ".gitconfig"),
    *("lefthook.yml", "lefthook.yaml", ".lefthook.yml", "lefthook-local.yml"),
)
# Of a repository that no guard watches: one in an ignored folder, or one that a job made in its copy.
_GIT_CONTROL = re.compile(
    r"(?is)(^|/)\.git($|/(.*/)?(config|config\.worktree|commondir|hooks(/.*(?<!\.sample))?)$)"
)

State = Literal["unapplied", "applied", "undone", "partly applied", "half done"]


class Change(NamedTuple):
    """What a change set does at one path. None is nothing."""

    before: Version | None
    after: Version | None
    ignored: bool = False
    # What the earlier jobs of a chain left there, oldest first. The folder may hold one of these already.
    between: tuple[Version | None, ...] = ()

    @property
    def kind(self) -> Literal["deleted", "added", "changed"]:
        return "deleted" if not self.after else "changed" if self.before else "added"

    @property
    def is_to_a_file(self) -> bool:
        sides = (self.before, self.after)
        return not same_with_attributes(*sides) and any(side and not is_folder(side) for side in sides)

    def reversed(self) -> "Change":
        return Change(self.after, self.before, self.ignored)


@dataclass(frozen=True)
class ChangeSet:
    """Two snapshots of a project, by id. The diff, apply, undo, `after` and the branch all read it."""

    before: str = ""
    after: str = ""
    # The outermost of the changed paths that stay out of the diff: in a copy all that git ignores, and in
    # place only caches.
    ignored: tuple[str, ...] = ()

    def paths(self, contents: Contents) -> dict[str, Change]:
        """Parents first."""
        ignored = set(self.ignored)
        return {
            path: Change(alone(old), alone(new), bool(ignored) and is_among(path, ignored))
            for path, old, new in Snapshot(contents, self.before).differences(self.after)
            if not same_with_attributes(alone(old), alone(new))
            and UNKEPT not in (old and old.kind, new and new.kind)
        }

    def sources(self, contents: Contents) -> dict[str, Change]:
        return {path: change for path, change in self.paths(contents).items() if not change.ignored}

    def unkept(self, contents: Contents) -> dict[str, Change]:
        """What changed, though its content is not on record."""
        return {
            path: Change(old, new)
            for path, old, new in Snapshot(contents, self.before).differences(self.after)
            if UNKEPT in (old and old.kind, new and new.kind)
        }

    def needs(self, contents: Contents) -> Iterator[str]:
        """The contents without which it could not be read or merged."""
        for _, *sides in Snapshot(contents, self.before).differences(self.after):
            yield from (side.content for side in sides if side and (is_file(side) or is_folder(side)))


@dataclass(frozen=True)
class Changes:
    """What a job's status says of its change set."""

    # Of the record in the job's folder.
    number: int
    branch: str | None = None
    # Absent for a job in place that changed nothing.
    diffstat: str | None = "no changes"
    # Ignored files that were written in a copy, in a few words.
    ignored: str | None = None
    warnings: tuple[str, ...] = ()
    # Absent if there is nothing to apply or undo.
    state: State | None = None
    # How many paths changed, and the first few, such as "deleted src/a.py". Deletions come first.
    count: int = 0
    paths: tuple[str, ...] = ()
    # Whole sentences: what is not kept, which refs moved and how to put them back, where commits are kept.
    notes: tuple[str, ...] = ()
    # Written files that can run unconfined later. A model's apply of them needs approval.
    runs_later: tuple[str, ...] = ()


@dataclass(frozen=True)
class Base:
    """What the copies of one run start from: the project's snapshot, with git folders of their own."""

    name: str
    # It is kept for as long as this folder is, or a record that started from it.
    holder: Path
    snapshot: str
    # By path in the project; the project's own is "".
    checkouts: dict[str, Checkout]
    # Whether its copies are shown at the project's own path.
    remapped: bool = False
    # The folders that are too large to copy: each one's path in the project, and where it really is.
    shared: dict[str, Path] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    # Files and links that name the project's path, which a copy at another path must change.
    relocated: tuple[str, ...] = ()
    size: int = 0
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class History:
    """What a job added to one repository of its copy."""

    # The content that packs its new objects.
    pack: str
    # By name without "refs/".
    refs: dict[str, str]
    # Its HEAD, if that holds commits of its own, and the name under which `refs` has it.
    head: str = ""
    head_name: str = ""
    # By their path among the objects of LFS.
    large_files: dict[str, str] = field(default_factory=dict)

    def other_refs(self) -> dict[str, str]:
        """Those that the exported branch does not stand for."""
        return {name: tip for name, tip in self.refs.items() if not (self.head and name == self.head_name)}


@dataclass(frozen=True)
class Watch:
    """What is needed to finish the record of jobs that work in place."""

    deny: tuple[str, ...]
    # The refs of each repository, by its top folder.
    refs: dict[str, dict[str, str]]
    # False if the project is past the bound, and only its git settings are guarded.
    has_snapshot: bool


@dataclass(frozen=True)
class Merged:
    """What one apply or undo did to the user's folder. It keeps all that this displaced."""

    effect: ChangeSet
    at_ns: int
    is_undo: bool = False


@dataclass
class CopyRecord:
    """The part of a record that only an isolated job has."""

    base: Base
    # The steps that it started from, and the snapshot that they add up to.
    inherited: tuple[ChangeSet, ...]
    start: str
    # Names the copy on disk for as long as that may hold work which is nowhere else.
    on_disk: str = ""
    # By shared folder, a snapshot of the overlay's layer that took the writes to it.
    layers: dict[str, str] = field(default_factory=dict)
    # A snapshot of its git folders, if it moved a ref, and what is new in each repository.
    git: str = ""
    histories: dict[str, History] = field(default_factory=dict)
    # Where those refs go in the user's repository.
    refs_at: str = ""
    branch: str = ""
    # The snapshot whose files are on the branch; by repository, the job's HEAD then and the branch's tip.
    exported: str = ""
    tips: dict[str, tuple[str, str]] = field(default_factory=dict)

    def git_contents(self) -> set[str]:
        """The contents that it names outside any snapshot."""
        return {name for each in self.histories.values() for name in (each.pack, *each.large_files.values())}


@dataclass
class Record:
    """One attempt's changes, with all that is needed to go on from them: `changes/N.json` in its folder."""

    project: Path
    cwd: Path
    summary: Changes
    # In a copy they start from the base, and include those of earlier attempts and of followed jobs.
    changes: ChangeSet
    # Absent for jobs that worked in place.
    copy: CopyRecord | None = None
    merges: list[Merged] = field(default_factory=list)
    # While it is partly applied, the paths that are.
    applied_paths: list[str] = field(default_factory=list)
    # What its jobs or its merges closed to the user in the folder. A merge opens these first.
    closed: tuple[str, ...] = ()

    # The rest is for jobs in place. `watch` is set until they have ended.
    watch: Watch | None = None
    # By path, a file of git's as it was and as the job wanted it.
    held_back: dict[str, tuple[tuple[int, str] | None, tuple[int, str] | None]] = field(default_factory=dict)
    # The large ignored folders and files that were there.
    unkept: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        """Whether a job may have done something that is not on record yet."""
        return bool(self.watch or (self.copy and self.copy.on_disk))

    def change_sets(self) -> list[ChangeSet]:
        """Every one that it refers to."""
        sets = [self.changes, *(merged.effect for merged in self.merges)]
        if copy := self.copy:
            sets += [*self.steps, *(ChangeSet("", each) for each in (*copy.layers.values(), copy.git))]
            sets += [ChangeSet(self.changes.before, each) for each in (copy.start, copy.exported) if each]
        return sets

    @property
    def steps(self) -> tuple[ChangeSet, ...]:
        """A copy's changes one by one, as each job of the chain made them."""
        assert self.copy
        own = ChangeSet(self.copy.start, self.changes.after, self.changes.ignored)
        return self.copy.inherited if own.before == own.after else (*self.copy.inherited, own)

    def store(self, folder: Path, contents: Contents, *, durable: bool = False) -> None:
        contents.flush()
        hold(contents.folder, folder)
        self.write(folder, durable=durable)

    def write(self, folder: Path, *, durable: bool = False) -> None:
        """Only once its contents are safe."""
        (folder / "changes").mkdir(parents=True, exist_ok=True)
        store_kept(folder / f"changes/{self.summary.number}.json", self, durable=durable)


def record_numbers(folder: Path) -> list[int]:
    return sorted(int(file.stem) for file in folder.glob("changes/*.json") if file.stem.isdigit())


def load_record(folder: Path, number: int | None = None) -> Record | None:
    """With no number, the latest."""
    file = folder / f"changes/{number or max(record_numbers(folder), default=0)}.json"
    return load_kept(file, Record) if file.exists() else None


def hold(store: Path, folder: Path) -> None:
    """Tells the collector that the records in `folder` need this store."""
    if not (link := store / "holders" / short_hash(folder)).is_symlink():
        link.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(folder)


def store_kept(file: Path, value: Any, *, durable: bool = False) -> None:
    stored = {"format": _FORMAT, "version": _VERSION, **asdict(value)}
    write_whole(file, json.dumps(stored, default=str).encode(), durable=durable)


@cache
def _reader(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def load_kept(file: Path, kind: type[T]) -> T:
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] == _FORMAT and stored["version"] > _VERSION:
            raise MurError("E-STO-001", f"{file} has version {stored['version']} of its format")
        value: T = _reader(kind).validate_python(stored)  # type: ignore[arg-type]
    except (ValueError, KeyError, TypeError):
        remedy = "nothing was changed; the job's diff may still hold what you need"
        raise MurError("E-STO-003", f"the record {file} is damaged", remedy) from None
    return value


def guard_file(home: Home, folder: Path, number: int) -> Path:
    return home.private / f"guards/{short_hash(folder, number)}.json"


def open_guards(home: Home) -> dict[Path, Guard]:
    guards = {}
    for file in sorted(home.private.glob("guards/*.json")):
        with suppress(OSError, MurError):
            if (guard := load_kept(file, Guard)).owner.exists():
                guards[file] = guard
            else:
                file.unlink()
    return guards


def diff_file(folder: Path, number: int) -> Path:
    return folder / f"changes/{number}.diff"


def cache_around(path: str) -> str | None:
    """The cache that a path is, or lies in. Tools write these unasked, and nobody wants to hear of them."""
    return found.string[: found.end(2)] if (found := _CACHES.search(path)) else None


def printable(path: str, most: int = 120) -> str:
    path = path if len(path) <= most else f"…{path[-most:]}"
    return path if path.isprintable() else ascii(path)


def few(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(printable(name, 60) for name in names[:most]) + more


def named(changes: dict[str, Change]) -> dict[str, Change]:
    """Without the folders that only came or went with what is in them."""
    holders = {path.rpartition("/")[0] for path in changes}
    return {
        path: each
        for path, each in changes.items()
        if each.is_to_a_file or path not in holders or each.kind == "changed"
    }


def described(summary: Changes, changes: dict[str, Change], project: Path, state: State) -> Changes:
    """The summary with the paths of `changes` filled in."""
    changes = named(changes)
    order = sorted(changes, key=lambda path: (changes[path].kind != "deleted", changes[path].ignored, path))
    paths = tuple(
        f"{changes[path].kind} {printable(path)}{'/' * (not changes[path].is_to_a_file)}"
        for path in order[:_NAMED_PATHS]
    )
    later = runs_later(project, [path for path, each in changes.items() if each.after and each.is_to_a_file])
    return replace(
        summary, state=state if changes else None, count=len(changes), paths=paths, runs_later=later
    )


def runs_later(project: Path, written: Collection[str]) -> tuple[str, ...]:
    if not written:
        return ()
    risky = [f"/{name}/" for name in (*_SETTINGS, *_HOOKS)]
    # A link by one of these names decides what is found beneath it.
    holders = tuple(f"/{name.partition('/')[0]}" for name in _SETTINGS)
    # The last is our own override.
    hooks = Git(project).fields("config", "-z", "--path", "--get-all", "core.hooksPath", accept=range(256))
    targets = [*control_files([str(project)])[0], *(os.path.join(project, each) for each in hooks[-2:-1])]
    configured = {os.path.relpath(each, project) for each in (*targets, *map(os.path.realpath, targets))}
    above = {parent for path in configured for parent in parents(path)}
    return tuple(
        path
        for path in sorted(written)
        if any(name in f"/{path.lower()}/" for name in risky)
        or f"/{path.lower()}".endswith(holders)
        or _GIT_CONTROL.search(path)
        or is_among(path, configured)
        or path in above
    )


def later_warning(paths: Sequence[str], happened: str) -> str:
    shown = ", ".join(quoted(path, 200) for path in paths[:8]) + (" and more" if len(paths) > 8 else "")
    return warning("W-RUN-001", f"{shown} {happened}, and can run unconfined later")


def is_binary(entry: Version | None, contents: Contents) -> bool:
    """As git tells, or too large to show."""
    if not entry or not is_file(entry):
        return False
    with contents.open(entry.content) as file:
        return entry.size > _MOST_DIFFED_BYTES or b"\0" in file.read(8000)


def write_diff(changes: dict[str, Change], contents: Contents, file: Path, *, binaries: bool = True) -> str:
    """A patch of the files' own bytes, whatever git's filters would store. Returns the diffstat.

    Very large files are only named, and so are all binary ones unless `binaries` is set.
    """
    files = {path: each for path, each in changes.items() if each.is_to_a_file}
    only_named = [
        path
        for path, each in files.items()
        for side in each[:2]
        if isinstance(side, Version)
        and (side.size > _MOST_DIFFED_BYTES if binaries else is_binary(side, contents))
    ]
    named_only = {path: files.pop(path) for path in dict.fromkeys(only_named)}
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"")
    shortstat = ""
    if files:
        with compared(files, contents) as compare:
            compare("--binary", f"--output={file}")
            shortstat = compare("--shortstat").strip()
    with file.open("ab") as patch:
        for path, each in named_only.items():
            old, new = c_quoted(f"a/{path}"), c_quoted(f"b/{path}")
            sides = (old if each.before else b"/dev/null", new if each.after else b"/dev/null")
            patch.write(b"diff --git %s %s\nBinary files %s and %s differ\n" % (old, new, *sides))
    count = len(named_only) + sum(map(_is_hidden_from_git, files.values()))
    count += int(shortstat.partition(" ")[0] or 0)
    lines = "".join(shortstat.partition(",")[1:])
    return f"{count} file{'s' * (count > 1)} changed{lines}" if count else "no changes"


def _is_hidden_from_git(change: Change) -> bool:
    """Of a file's mode, git knows only whether its owner may run it."""
    old, new = change[:2]
    return bool(old and new and old.content == new.content and not (old.mode ^ new.mode) & ~0o677)


@contextmanager
def compared(changes: dict[str, Change], contents: Contents) -> Iterator[Callable[..., str]]:
    """Gives `git diff-tree` on the two sides of these changes, in a repository that holds nothing else."""
    folder = contents.folder
    settings = {"fastimport.unpackLimit": "0", "pack.compression": "0", "core.fsync": "none"}
    with (
        Repository.absent(folder).scratch(folder, folder, settings) as git,
        tempfile.TemporaryFile(dir=folder) as stream,
    ):
        for side in ("before", "after"):
            stream.write(b"commit refs/heads/%s\ncommitter mur-mcp <> 0 +0000\ndata 0\n" % side.encode())
            for path, change in changes.items():
                if (entry := getattr(change, side)) and not is_folder(entry):
                    _write_file(stream, path, entry, contents)
        stream.seek(0)
        git.run("fast-import", "--quiet", "--depth=0", stdin=stream)
        yield partial(git, "diff-tree", "-r", "--find-renames", "refs/heads/before", "refs/heads/after")


def _write_file(stream: IO[bytes], path: str, entry: Version, contents: Contents) -> None:
    name = c_quoted(path)
    if entry.mode == LINK:
        target = os.fsencode(entry.content)
        stream.write(b"M 120000 inline %s\ndata %d\n%s\n" % (name, len(target), target))
        return
    with contents.open(entry.content) as content:
        mode = b"755" if entry.mode & stat.S_IXUSR else b"644"
        stream.write(b"M %s inline %s\ndata %d\n" % (mode, name, content.seek(0, os.SEEK_END)))
        content.seek(0)
        stream.writelines(chunks(content))
    stream.write(b"\n")
