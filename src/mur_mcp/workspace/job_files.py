"""Opening a file that a job made: in its changes, its folder or its /tmp, and nowhere else."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.files import folder_within, real
from mur_mcp.records.folder import JobFolder
from mur_mcp.sandbox.policy import TMP_FOLDERS, tmp_layer_files
from mur_mcp.workspace.changes import Record, load_record
from mur_mcp.workspace.isolated import absorb_bundle, layer_of
from mur_mcp.workspace.snapshot import LINK, Snapshot, is_file
from mur_mcp.workspace.store import Contents, open_file, project_contents

# The rest of a job's folder is a workspace's records, which hold files that the job was only given.
_JOBS_OWN = ("home", "tmp", "logs", "out", "trace.jsonl", "attempts")
_MOST_LINKS = 8


def open_job_file(home: Home, name: str, folder: JobFolder, layers: Sequence[Path]) -> IO[bytes]:
    """`name` is a path as the job saw it, or one in the job's folder. `layers` may hold its /tmp."""
    if not name or "\0" in name:
        raise MurError("E-ARG-001", f"file {quoted(name)} is not a path")
    record, written = load_record(folder.root), []
    record = record if record and record.copy else None
    in_project = _in_project(name, folder, record) if record else []
    places = list(_places(name, folder, bool(record), layers))
    if not in_project and not places:
        raise _outside(name)
    if record:
        with project_contents(home, record.project) as contents:
            absorb_bundle(contents, folder.root)
            for path in in_project:
                live = record.is_open and _open_live(folder, record, contents, path)
                if found := live or _open_changed(record, contents, path):
                    return found
            written = [
                path for path, change in record.changes.paths(contents).items() if is_file(change.after)
            ]
    for root, path in places:
        if found := _open_within(root, path):
            return found
    remedy = (
        nearest(name, written[:2000])
        if written
        else "name a file that the job wrote; a folder cannot be read"
    )
    raise MurError(
        "E-ARG-002", f"no file {quoted(name, 200)} is in the job's changes, folder or /tmp", remedy
    )


def _outside(name: str) -> Refusal:
    what = f"{quoted(name, 200)} leads outside the job's changes, folder and /tmp"
    return Refusal(what, "name a file that the job wrote there")


def _relative(path: Path, root: Path) -> list[str]:
    plain = Path(os.path.normpath(path))
    return [str(plain.relative_to(root))] if plain.is_relative_to(root) else []


def _in_project(name: str, folder: JobFolder, record: Record) -> list[str]:
    """From the job's cwd, or from the project's top as in the diff."""
    project = record.project
    found = _relative(record.cwd / name, project) + _relative(project / name, project)
    return found + _relative(Path(name), folder.work)


def _places(
    name: str, folder: JobFolder, isolated: bool, layers: Sequence[Path]
) -> Iterator[tuple[Path, str]]:
    if not isolated:
        yield from ((folder.work, path) for path in _relative(folder.work / name, folder.work))
    for path in _relative(folder.root / name, folder.root):
        first, _, rest = path.partition("/")
        if first in _JOBS_OWN or (first == "work" and not isolated):
            yield (folder.root / first, rest) if rest else (folder.root, first)
    temporary = [(seen_at, tmp_layer_files(layer, seen_at)) for layer in layers for seen_at in TMP_FOLDERS]
    for seen_at, root in (*temporary, ("/tmp", folder.tmp), ("/run/tmp", folder.tmp)):
        yield from ((root, path) for path in _relative(Path(name), Path(seen_at)))


def _open_live(folder: JobFolder, record: Record, contents: Contents, path: str) -> IO[bytes] | None:
    """From the copy of a job that is still at work, unless the file is as the job was given it."""
    assert record.copy
    for shared in record.copy.base.shared if record.copy.base.remapped else ():
        layer = layer_of(folder.root, record.project, shared)
        if path.startswith(f"{shared}/") and (live := _open_within(layer, path[len(shared) + 1 :])):
            return live
    if live := _open_within(folder.work, path):
        real = os.path.relpath(os.path.realpath(folder.work / path), folder.work)
        given, found = Snapshot(contents, record.copy.base.snapshot).at(real), os.fstat(live.fileno())
        if not given or (given.mtime_ns, given.size) != (found.st_mtime_ns, found.st_size):
            return live
        live.close()
    return None


def _open_changed(record: Record, contents: Contents, path: str) -> IO[bytes] | None:
    assert record.copy
    changes = record.changes.paths(contents)
    for _ in range(_MOST_LINKS):
        entry = changes[path].after if path in changes else None
        if not entry or entry.mode != LINK:
            break
        target = _relative((record.project / path).parent / entry.content, record.project)
        if not target:
            raise _outside(path)
        path = target[0]
    for shared, layer in record.copy.layers.items():
        if not entry and path.startswith(f"{shared}/"):
            entry = Snapshot(contents, layer).at(path[len(shared) + 1 :])
    return contents.open_on_disk(entry.content) if entry and is_file(entry) else None


def _open_within(root: Path, path: str) -> IO[bytes] | None:
    """Checks where the links lead, then opens that through no link, so that none can be swapped in."""
    if not (target := real(root / path)).is_relative_to(root):
        raise _outside(path)
    parent, _, name = str(target.relative_to(root)).rpartition("/")
    try:
        with folder_within(root, parent) as folder:
            return open_file(name, folder)
    except PermissionError:
        raise MurError(
            "E-ARG-001", f"the job made {quoted(path, 200)} unreadable", "name another file"
        ) from None
    except OSError:
        return None
