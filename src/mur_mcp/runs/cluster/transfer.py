"""What travels between the server and a node: a job's frames and orders, and the files that go with them."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError
from mur_mcp.files import entries, write_whole
from mur_mcp.job.seam import Event, JobSpec, Steering, Stop

# By relative path: the content, and whether it is a program.
Files = dict[str, tuple[bytes, bool]]

MOST_WORK_BYTES = 64 << 20
# An agent CLI keeps its sessions in `cli`, and an isolated job's saved changes are in `changes`.
_RECORDS, _WORK = ("trace.jsonl", "out", "logs", "cli"), ("work", "changes")
_LIVE_BYTES_PER_SEC = 1 << 20


def _regular_files(folder: Path, names: Iterable[str]) -> dict[str, os.stat_result]:
    """Those that have these names in `folder` or lie beneath them, by relative path."""
    files, top = {}, f"{folder}/"
    for path in (top + name for name in names):
        for each in [entry.path for entry in entries(path)] if os.path.isdir(path) else [path]:
            with suppress(FileNotFoundError):
                if stat.S_ISREG((found := os.lstat(each)).st_mode):
                    files[each.removeprefix(top)] = found
    return files


def _entry(folder: Path, name: str, found: os.stat_result) -> tuple[bytes, bool]:
    with open(f"{folder}/{name}", "rb", buffering=0) as file:
        return file.read(), bool(found.st_mode & stat.S_IXUSR)


def pack(path: Path) -> Files:
    """A folder or a file, under its own name."""
    files = _regular_files(path.parent, [path.name])
    return {name: _entry(path.parent, name, found) for name, found in files.items()}


def unpack(files: Files, folder: Path) -> None:
    top = os.path.realpath(folder)
    for name, (content, is_program) in files.items():
        path = os.path.realpath(os.path.join(top, name))
        if not path.startswith(f"{top}/"):
            raise MurError("E-RAY-001", f"the file {name!r} would land outside {folder}")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_whole(path, content, mode=0o755 if is_program else 0o644)


def pack_work(folder: Path) -> Files | None:
    """What a job made, or None if it is too large to travel."""
    files = _regular_files(folder, _WORK)
    if sum(found.st_size for found in files.values()) > MOST_WORK_BYTES:
        return None
    return {name: _entry(folder, name, found) for name, found in files.items()}


class RecordsWatch:
    """Finds the records of a job that have changed since they were last sent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[str, tuple[tuple[int, int], float]] = {}

    def changed(self, *, everything: bool) -> Files:
        """Files go whole, so unless `everything` is asked for, a large one goes less often."""
        files, now = {}, time.monotonic()
        for name, found in _regular_files(self._folder, _RECORDS).items():
            mark, (sent_mark, sent_at) = (found.st_size, found.st_mtime_ns), self._sent.get(name, (None, 0))
            if mark != sent_mark and (everything or now - sent_at > found.st_size / _LIVE_BYTES_PER_SEC):
                with suppress(FileNotFoundError):
                    files[name] = _entry(self._folder, name, found)
                    self._sent[name] = mark, now
        return files


def relocated(capsule: Capsule, move: Callable[[Path], Path]) -> Capsule:
    """The capsule with each component, artifact folder and skill file where `move` puts it."""
    artifacts = []
    for artifact in capsule.artifacts:
        if artifact.manifest.native:
            folder = move(artifact.folder)
            payload = folder / artifact.payload.relative_to(artifact.folder)
        else:
            folder = (payload := move(artifact.payload)).parent
        artifacts.append(replace(artifact, folder=folder, payload=payload))
    children = tuple(relocated(child, move) for child in capsule.children)
    component = capsule.component and move(capsule.component)
    return replace(capsule, component=component, artifacts=tuple(artifacts), children=children)


def parcel_name(path: Path) -> str:
    """Changes when the files do."""
    files = _regular_files(path.parent, [path.name])
    marks = [(name, found.st_size, found.st_ctime_ns) for name, found in files.items()]
    return hashlib.sha256(repr((str(path), marks)).encode()).hexdigest()[:24]


Method = Literal["recorded", "permit_model_call", "ask", "run_fleet"]


class HostCall(NamedTuple):
    """A call to the job's JobHost."""

    number: int
    method: Method
    arguments: tuple[Any, ...]


class Withdrawn(NamedTuple):
    """The job no longer waits for that request."""

    number: int


class Records(NamedTuple):
    """Files of the job's folder."""

    files: Files


class NewJob(NamedTuple):
    """A job for the node."""

    spec: JobSpec
    # What its earlier attempts left.
    earlier: Files


class HostReply(NamedTuple):
    """What a request returned or raised."""

    number: int
    value: object


Frame = Event | HostCall | Withdrawn | Records
Order = NewJob | HostReply | Stop | Steering
