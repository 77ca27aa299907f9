"""Change sets, their diff, and the record in which a job's folder keeps one."""

import json
import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from mur_mcp.errors import MurError
from mur_mcp.files import write_whole
from mur_mcp.workspace.git import Checkout, Repository, c_quoted
from mur_mcp.workspace.snapshot import LINK, Entry, Snapshot, alone, is_among, is_file, is_folder, same
from mur_mcp.workspace.store import Contents, chunks, short_hash

T = TypeVar("T")

_FORMAT, _VERSION = "mur-mcp changes", 1


class Change(NamedTuple):
    """What a change set does at one path. None is nothing."""

    before: Entry | None
    after: Entry | None
    ignored: bool = False
    # What the earlier jobs of a chain left there, oldest first. The folder may hold one of these already.
    between: tuple[Entry | None, ...] = ()


@dataclass(frozen=True)
class ChangeSet:
    """Two snapshots of a project, by id. The diff, an apply, `after` and the branch all read it."""

    before: str = ""
    after: str = ""
    # The outermost of the changed paths that git ignores.
    ignored: tuple[str, ...] = ()

    def paths(self, contents: Contents) -> dict[str, Change]:
        """Parents first."""
        ignored = set(self.ignored)
        return {
            path: Change(alone(old), alone(new), is_among(path, ignored))
            for path, old, new in Snapshot(contents, self.before).differences(self.after)
            if not same(alone(old), alone(new))
        }

    def sources(self, contents: Contents) -> dict[str, Change]:
        return {path: change for path, change in self.paths(contents).items() if not change.ignored}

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
    diffstat: str = "no changes"
    # Ignored files that were written, in a few words.
    ignored: str | None = None
    warnings: tuple[str, ...] = ()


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


@dataclass
class Journal:
    """A merge into the user's folder that has begun. It is stored before the folder is touched."""

    effect: ChangeSet
    # By path, the name under which its new version is drafted.
    drafts: dict[str, str]


@dataclass
class Record:
    """One attempt's changes, with all that is needed to go on from them: `changes/N.json` in its folder."""

    project: Path
    cwd: Path
    base: Base
    summary: Changes
    # From the base, so it includes the changes of earlier attempts and of the jobs that it follows.
    changes: ChangeSet
    # Those changes one by one, and the snapshot that they add up to.
    inherited: tuple[ChangeSet, ...] = ()
    start: str = ""
    # By shared folder, a snapshot of the overlay's layer that took the writes to it.
    layers: dict[str, str] = field(default_factory=dict)
    # Names the copy on disk for as long as that may hold work which is nowhere else.
    open_copy: str = ""
    branch: str = ""
    # The snapshot whose files are on the branch.
    exported: str = ""
    # What each apply did to the user's folder.
    applies: list[ChangeSet] = field(default_factory=list)
    journal: Journal | None = None

    @property
    def steps(self) -> tuple[ChangeSet, ...]:
        own = ChangeSet(self.start, self.changes.after, self.changes.ignored)
        return self.inherited if own.before == own.after else (*self.inherited, own)

    def change_sets(self) -> list[ChangeSet]:
        """Every one that it refers to."""
        layers = (ChangeSet("", layer) for layer in self.layers.values())
        pending = [self.journal.effect] if self.journal else []
        exported = ChangeSet(self.changes.before, self.exported or self.changes.before)
        return [self.changes, *self.steps, *layers, *self.applies, *pending, exported]

    def store(self, folder: Path, contents: Contents, *, durable: bool = False) -> None:
        contents.flush()
        hold(contents, folder)
        (folder / "changes").mkdir(parents=True, exist_ok=True)
        store_kept(folder / f"changes/{self.summary.number}.json", self, durable=durable)


def record_numbers(folder: Path) -> list[int]:
    return sorted(int(file.stem) for file in folder.glob("changes/*.json") if file.stem.isdigit())


def load_record(folder: Path, number: int | None = None) -> Record | None:
    """With no number, the latest."""
    file = folder / f"changes/{number or max(record_numbers(folder), default=0)}.json"
    return load_kept(file, Record) if file.exists() else None


def hold(contents: Contents, folder: Path) -> None:
    """Tells the collector that the records in `folder` need this store."""
    if not (link := contents.folder / "holders" / short_hash(folder)).is_symlink():
        link.parent.mkdir(exist_ok=True)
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


def write_diff(changes: dict[str, Change], contents: Contents, file: Path) -> str:
    """A patch of the files' own bytes, whatever git's filters would store. Returns the diffstat."""
    sides = [
        {path: entry for path, each in changes.items() if (entry := side(each)) and not is_folder(entry)}
        for side in (attrgetter("before"), attrgetter("after"))
    ]
    file.parent.mkdir(exist_ok=True)
    if not any(sides):
        file.write_bytes(b"")
        return "no changes"
    folder = contents.folder
    with (
        Repository.absent(folder).scratch(folder, folder, {"fastimport.unpackLimit": "0"}) as git,
        tempfile.TemporaryFile(dir=folder) as stream,
    ):
        for name, entries in zip((b"before", b"after"), sides, strict=True):
            stream.write(b"commit refs/heads/%s\ncommitter mur-mcp <> 0 +0000\ndata 0\n" % name)
            for path, entry in entries.items():
                _write_file(stream, path, entry, contents)
        stream.seek(0)
        git.run("fast-import", "--quiet", stdin=stream)
        compare = ("diff-tree", "-r", "--find-renames", "refs/heads/before", "refs/heads/after")
        git(*compare, "--binary", f"--output={file}")
        return git(*compare, "--shortstat").strip() or "no changes"


def _write_file(stream: IO[bytes], path: str, entry: Entry, contents: Contents) -> None:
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
