"""Opening a file that a job made: in its changes, its folder or its /tmp, and nowhere else."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.records.folder import JobFolder
from mur_mcp.workspace.changes import ChangeSet, blobs_folder
from mur_mcp.workspace.copy import read_marks
from mur_mcp.workspace.files import LINK, folder_within, is_file, mark_of, open_file
from mur_mcp.workspace.worktree import Worktree

# The rest of a job's folder is a workspace's records, which hold files that the job was only given.
_JOBS_OWN = ("home", "tmp", "logs", "out", "trace.jsonl", "attempts")
_MOST_LINKS = 8


def open_job_file(
    name: str, folder: JobFolder, worktree: Worktree | None, tmp_layer: Path | None
) -> BinaryIO:
    """`name` is a path as the job saw it, or one in the job's folder."""
    if not name or "\0" in name:
        raise MurError("E-ARG-001", f"file {quoted(name)} is not a path")
    in_project = _in_project(name, worktree) if worktree else []
    places = list(_places(name, folder, bool(worktree), tmp_layer))
    if not in_project and not places:
        raise _outside(name)
    changes = ChangeSet.load(worktree.owner) if worktree else ChangeSet()
    for path in in_project:
        assert worktree
        if found := _open_changed(worktree, changes, path):
            return found
    for root, path in places:
        if found := _open_within(root, path):
            return found
    written = [path for path, change in changes.paths.items() if is_file(change.after)][:2000]
    remedy = nearest(name, written) if written else "name a file that the job wrote; a folder cannot be read"
    raise MurError(
        "E-ARG-002", f"no file {quoted(name, 200)} is in the job's changes, folder or /tmp", remedy
    )


def _outside(name: str) -> Refusal:
    what = f"{quoted(name, 200)} leads outside the job's changes, folder and /tmp"
    return Refusal(what, "name a file that the job wrote there")


def _relative(path: Path, root: Path) -> list[str]:
    plain = Path(os.path.normpath(path))
    return [str(plain.relative_to(root))] if plain.is_relative_to(root) else []


def _in_project(name: str, worktree: Worktree) -> list[str]:
    """From the job's cwd, or from the project's top as in the diff."""
    project = worktree.project
    found = _relative((worktree.cwd or project) / name, project) + _relative(project / name, project)
    return found + _relative(Path(name), worktree.root)


def _places(
    name: str, folder: JobFolder, isolated: bool, tmp_layer: Path | None
) -> Iterator[tuple[Path, str]]:
    if not isolated:
        yield from ((folder.work, path) for path in _relative(folder.work / name, folder.work))
    for path in _relative(folder.root / name, folder.root):
        first, _, rest = path.partition("/")
        if first in _JOBS_OWN or (first == "work" and not isolated):
            yield (folder.root / first, rest) if rest else (folder.root, first)
    for seen_at, root in (("/tmp", tmp_layer), ("/tmp", folder.tmp), ("/run/tmp", folder.tmp)):
        if root:
            yield from ((root, path) for path in _relative(Path(name), Path(seen_at)))


def _open_changed(worktree: Worktree, changes: ChangeSet, path: str) -> BinaryIO | None:
    if worktree.open_marker.exists() and worktree.base.id and (live := _open_within(worktree.root, path)):
        with suppress(OSError, EOFError):
            if mark_of(os.fstat(live.fileno())) not in read_marks(worktree).values():
                return live
        live.close()
    for _ in range(_MOST_LINKS):
        version = changes.paths[path].after if path in changes.paths else None
        if not version or version.mode != LINK:
            break
        target = _relative((worktree.project / path).parent / version.content, worktree.project)
        if not target:
            raise _outside(path)
        path = target[0]
    if version and is_file(version):
        return _open_within(blobs_folder(worktree.owner), version.content)
    for shared, _ in worktree.base.shared:
        if path.startswith(f"{shared}/"):
            return _open_within(worktree.layer(shared), path[len(shared) + 1 :])
    return None


def _open_within(root: Path, path: str) -> BinaryIO | None:
    """Checks where the links lead, then opens that through no link, so that none can be swapped in."""
    real = Path(os.path.realpath(root / path))
    if not real.is_relative_to(root):
        raise _outside(path)
    parent, _, name = str(real.relative_to(root)).rpartition("/")
    try:
        with folder_within(root, parent) as folder:
            return open_file(name, folder)
    except PermissionError:
        raise MurError(
            "E-ARG-001", f"the job made {quoted(path, 200)} unreadable", "name another file"
        ) from None
    except OSError:
        return None
