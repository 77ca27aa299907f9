"""Brings what earlier releases kept of a job's files into today's format. The store's upgrade calls it once.

Schema 2 kept a pickled snapshot and a file for each content. Schema 1 kept a plain checkout, then only a
branch. The new record is stored before anything old is removed, so a migration that is killed can be
repeated.
"""

import json
import logging
import marshal
import os
import pickle
import stat
import tempfile
import time
from array import array
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any

from mur_mcp.config.home import Home
from mur_mcp.errors import DISK_ERRORS, storage_error, warning
from mur_mcp.records.folder import JobFolder, remove_tree
from mur_mcp.workspace.base import base_file
from mur_mcp.workspace.branch import Branch, commit_files
from mur_mcp.workspace.changes import (
    Base,
    Changes,
    ChangeSet,
    CopyRecord,
    Merged,
    Record,
    load_kept,
    load_record,
    store_kept,
)
from mur_mcp.workspace.copy import Copy, Layer
from mur_mcp.workspace.git import Checkout, Git, Repository
from mur_mcp.workspace.isolated import as_copied, layer_of, summarised
from mur_mcp.workspace.snapshot import FOLDER, LINK, Snapshot, Version, Writes
from mur_mcp.workspace.store import Contents, Seen, project_contents, short_hash

_OLD_PACKAGE = "mur_mcp.session.workspace"
_OLD_CLASSES = ("worktree.Snapshot", "git.Repository", "manifest.Manifest", "manifest.Checkout")
_OLD_FILES = ("snapshot", "apply.json", "worktree.open", "worktree.lock", "changes/index.json")
_GITLINK = 0o160000

log = logging.getLogger(__name__)


class _OldPickle(pickle.Unpickler):
    """Gives the old classes' fields, and refuses every other class, so a pickle can run nothing."""

    def find_class(self, module: str, name: str) -> type:
        if name == "PosixPath" and module in ("pathlib", "pathlib._local"):
            return PosixPath
        if f"{module}.{name}" in (f"{_OLD_PACKAGE}.{each}" for each in _OLD_CLASSES):
            return SimpleNamespace
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a snapshot")


def migrate_workspace(home: Home, folder: Path, record: str) -> None:
    """`record` is the JSON of its row in the old store. What cannot be read is left as it is."""
    try:
        if folder.is_dir() and not load_record(folder):
            row = json.loads(record)
            repository = _repository(row["base"]["repository"])
            with project_contents(home, repository.top) as contents:
                convert = _from_schema_2 if row["base"].get("id") else _from_schema_1
                convert(home, folder, row, repository, contents).store(folder, contents, durable=True)
    except Exception as error:
        if (
            isinstance(error, OSError)
            and error.errno in DISK_ERRORS
            and not isinstance(error, PermissionError)
        ):
            raise storage_error(error, home.private) from None
        log.warning("the changes in %s could not be migrated, and are left as they are: %r", folder, error)
        (home.private / "copies").mkdir(exist_ok=True)
        (home.private / "copies/still-needed").touch()
        return
    for name in _OLD_FILES:
        (folder / name).unlink(missing_ok=True)
    for name in ("copy", "changes/blobs"):
        remove_tree(folder / name)


def finish_migration(home: Home) -> None:
    if not (home.private / "copies/still-needed").exists():
        remove_tree(home.private / "copies")


def _repository(fields: dict[str, Any]) -> Repository:
    own = fields.get("own_dir")
    return Repository(
        Path(fields["top"]), Path(fields["common_dir"]), fields["object_format"], own and Path(own)
    )


class _OldBlobs:
    """The folders in which schema 2 kept a file for each content."""

    def __init__(self, contents: Contents, *folders: Path) -> None:
        self._contents, self._folders = contents, folders

    def add(self, name: str) -> tuple[str, int]:
        path = next(filter(os.path.exists, (f"{folder}/{name}" for folder in self._folders)))
        return self._contents.take(path), os.stat(path).st_size

    def entry(self, version: list[Any] | None) -> Version | None:
        if not version or not stat.S_ISREG(version[0]):
            return Version(*version[:2]) if version else None
        try:
            content, size = self.add(version[1])
        except StopIteration:
            # A job's folder that came from a cluster's node holds only what changed.
            content, size = version[1], 0
        return Version(version[0], content, version[2], size)


def _from_schema_2(home: Home, folder: Path, row: Any, repository: Repository, contents: Contents) -> Record:
    old_store = home.private / "copies" / short_hash(repository.top)
    blobs = _OldBlobs(contents, folder / "changes/blobs", old_store / "blobs")
    index = folder / "changes/index.json"
    kept = json.loads(index.read_bytes()) if index.exists() else {"paths": {}, "summary": {}}
    paths = kept["paths"]
    if (folder / "snapshot").exists():
        base = _old_base(folder, row["base"]["id"], blobs, contents)
    else:
        befores = Snapshot(contents).edited(
            {path: blobs.entry(before) for path, (before, *_) in paths.items()}
        )
        base = Base("", folder, befores.id, {"": Checkout(repository, {})})
    ignored = tuple(path for path, (*_, is_ignored) in paths.items() if is_ignored)
    start = Snapshot(contents, base.snapshot)
    # Each path had a list of steps. The nth of every path makes one step of today's.
    steps, snapshot = [], start
    for number in range(max((len(each) for _, each, _ in paths.values()), default=0)):
        writes = {
            path: blobs.entry(each[-1 if is_ignored else number][1])
            for path, (_, each, is_ignored) in paths.items()
            if number < len(each)
        }
        steps.append(ChangeSet(snapshot.id, (snapshot := snapshot.edited(writes)).id, ignored))
    old, cwd = kept["summary"], Path(row.get("cwd") or repository.top)
    copy = CopyRecord(
        base, tuple(steps), snapshot.id, refs_at=f"refs/mur-mcp/{short_hash(folder)}", branch=row["branch"]
    )
    record = Record(
        repository.top, cwd, Changes(1, old.get("branch")), ChangeSet(start.id, snapshot.id, ignored), copy
    )
    if (folder / "worktree.open").exists():
        copy.on_disk = f"copy {short_hash(folder)}"
        _vouch_for_copy(folder, record.project, copy, contents)
        return record
    copy.exported = snapshot.id if kept.get("committed") else ""
    for path in base.shared:
        if (layer := layer_of(folder, repository.top, path)).is_dir():
            copy.layers[path] = Layer(contents, layer, unread=True).scan().id
    if (folder / "apply.json").exists():
        drafts = json.loads((folder / "apply.json").read_bytes())["drafts"]
        for draft in drafts:
            (repository.top / draft).unlink(missing_ok=True)
        record.merges = [Merged(record.changes, (folder / "apply.json").stat().st_mtime_ns)]
        record.summary = replace(record.summary, state="half done" if drafts else "applied")
    record.summary = summarised(
        folder, record, contents, [w for w in old.get("warnings", ()) if w not in base.warnings]
    )
    return record


def _old_base(folder: Path, name: str, blobs: _OldBlobs, contents: Contents) -> Base:
    if (file := base_file(contents, name)).exists():
        return load_kept(file, Base)
    with (folder / "snapshot").open("rb") as stream:
        snapshot, manifest = _OldPickle(stream).load(), _OldPickle(stream).load()
    checkouts = {
        path: Checkout(
            _repository(vars(old.repository)),
            old.settings,
            old.commit,
            old.pack and blobs.add(old.pack)[0],
            old.submodules,
        )
        for path, old in manifest.checkouts.items()
    }
    files = Snapshot(contents).edited({path: blobs.entry(entry) for path, entry in manifest.entries.items()})
    shared, listed = dict(snapshot.shared), (tuple(manifest.ignored), tuple(manifest.relocated))
    base = Base(
        name,
        folder,
        files.id,
        checkouts,
        snapshot.remapped,
        shared,
        *listed,
        snapshot.size,
        tuple(manifest.warnings),
    )
    contents.flush()
    file.parent.mkdir(exist_ok=True)
    store_kept(file, base)
    return base


def _vouch_for_copy(folder: Path, project: Path, copy: CopyRecord, contents: Contents) -> None:
    """The old marks of an open copy tell which of its files are as they were given."""
    given = as_copied(Copy(contents, JobFolder(folder).work, copy.on_disk), copy, project)
    by_folder = defaultdict[str, dict[str, int]](dict)
    for path, mark in marshal.loads((folder / "copy/marks").read_bytes()).items():
        parent, _, name = path.rpartition("/")
        by_folder[parent][name] = mark
    news: dict[str, Seen | None] = {}
    for parent, marks in by_folder.items():
        listing = entry.content if parent and (entry := given.at(parent)) else given.id
        news[parent] = Seen(listing, 0, os.fsencode("/".join(marks)), array("q", marks.values()).tobytes())
    contents.note_seen(copy.on_disk, news)


def _from_schema_1(home: Home, folder: Path, row: Any, repository: Repository, contents: Contents) -> Record:
    """A checkout that was left open is committed, and the branch's changes become the change set."""
    first, wanted, job = row["base"]["commit"], row["branch"], JobFolder(folder)
    branch = Branch.find(repository, wanted)
    name, tip = (wanted, branch.parent) if branch.parent else (None, first)
    ignores = repository.git("config", "--path", "core.excludesFile", accept=(0, 1))
    if (folder / "worktree.open").exists():
        # Git would record a nested repository as a bare pointer, and its files would be lost.
        for nested in list(job.work.glob("**/.git")):
            remove_tree(nested) if nested.is_dir() and not nested.is_symlink() else nested.unlink(
                missing_ok=True
            )
        with repository.scratch(job.work, folder, {"core.excludesFile": ignores} if ignores else {}) as git:
            git("read-tree", tip)
            if (commit := commit_files(git, tip, f"Changes from {wanted}", home)) != tip:
                branch.move_to(commit)
                name, tip = branch.name, commit
    with repository.scratch(repository.top, folder, {}) as git:
        before, after = _sides(git, first, tip, contents)
    base = Base("", folder, before, {"": Checkout(repository, {})})
    copy = CopyRecord(base, (), before, refs_at=f"refs/{wanted}", branch=wanted, exported=after)
    record = Record(repository.top, repository.top, Changes(1, name), ChangeSet(before, after), copy)
    if tip == first and job.diff.exists() and job.diff.stat().st_size:
        lost = warning("W-GIT-001", f"the branch {wanted} is gone", f"run: git apply {job.diff}")
        record.summary = Changes(1, warnings=(lost,))
    else:
        record.summary = summarised(folder, record, contents)
    return record


def _sides(git: Git, first: str, tip: str, contents: Contents) -> list[str]:
    fields = git.fields("diff-tree", "-r", "-t", "-z", first, tip) if tip != first else []
    sides: list[Writes] = [{}, {}]
    for line, path in zip(fields[::2], fields[1::2], strict=True):
        *modes, before, after, _ = line[1:].split()
        for side, mode, name in zip(sides, (int(mode, 8) for mode in modes), (before, after), strict=True):
            if stat.S_ISDIR(mode):
                side[path] = Version(FOLDER)
            elif stat.S_ISLNK(mode):
                side[path] = Version(LINK, git("cat-file", "blob", name))
            elif mode not in (0, _GITLINK):
                # With the line endings that its checkout had.
                with tempfile.TemporaryFile(dir=contents.folder) as file:
                    git.run("cat-file", "--filters", f"--path={path}", name, stdout=file)
                    size = file.seek(0, os.SEEK_END)
                    file.seek(0)
                    side[path] = Version(mode, contents.add(file), time.time_ns(), size)
    return [Snapshot(contents).edited(side).id for side in sides]
