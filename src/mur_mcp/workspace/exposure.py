"""When jobs could write in a user's folder. It tells what a job may have planted from what the user set.

A folder's log has a line for each job's start (`+`) and end (`-`), and for each moment at which no job
was there (`=`), which ends whatever a dead server left open. Running jobs hold a shared lock on it.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.workspace.files import short_hash
from mur_mcp.workspace.threads import try_lock

_MOST_BYTES = 1 << 19
# Files are stamped by a coarser clock than ours.
_TICK_NS = 10_000_000


def records_folder(home: Home) -> Path:
    return home.private / "exposure"


def _log(home: Home, folder: Path) -> str:
    return f"{records_folder(home)}/{short_hash(folder)}.log"


def _note(log: int, sign: str, offset_ns: int = 0) -> None:
    os.write(log, f"{sign}{time.time_ns() + offset_ns}\n".encode())


@contextmanager
def exposed(home: Home, folder: Path) -> Iterator[None]:
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
    try:
        log = os.open(_log(home, folder), flags, 0o600)
    except FileNotFoundError:
        records_folder(home).mkdir(parents=True, exist_ok=True)
        log = os.open(_log(home, folder), flags, 0o600)
    try:
        if try_lock(log):
            _shorten(log)
            _note(log, "=")
        fcntl.flock(log, fcntl.LOCK_SH)
        _note(log, "+", -_TICK_NS)
        try:
            yield
        finally:
            _note(log, "-")
    finally:
        os.close(log)


def _shorten(log: int) -> None:
    if (size := os.fstat(log).st_size) > _MOST_BYTES:
        newer = os.pread(log, size, size // 2).partition(b"\n")[2]
        os.ftruncate(log, 0)
        os.write(log, newer)


def written_while_exposed(home: Home, file: Path) -> bool:
    try:
        written = file.stat().st_ctime_ns
    except OSError:
        return False
    folders = {*file.parents, *file.resolve().parents}
    return any(start <= written <= end for folder in folders for start, end in _spans(_log(home, folder)))


def _spans(path: str) -> Iterator[tuple[int, float]]:
    if not os.path.exists(path):
        return
    with open(path, "a+b", buffering=0) as log:
        if try_lock(log.fileno()):
            _note(log.fileno(), "=")
        log.seek(0)
        lines = log.read().split()
    jobs = start = 0
    for sign, moment in ((line[:1], int(line[1:])) for line in lines if line[1:].isdigit()):
        if sign == b"+":
            jobs, start = jobs + 1, start if jobs else moment
        elif jobs and not (jobs := jobs - 1 if sign == b"-" else 0):
            yield start, moment
    if jobs:
        yield start, float("inf")
