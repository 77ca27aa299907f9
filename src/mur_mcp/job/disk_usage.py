"""Measuring folders, off the event loop."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from mur_mcp.event_loop import Pending


def entries(root: str | Path) -> Iterator[os.DirEntry[str]]:
    """Everything beneath `root`. Unlike os.walk it does not recurse, since a job chooses the depth."""
    folders = [str(root)]
    while folders:
        # Jobs add and remove files while we look.
        with suppress(OSError), os.scandir(folders.pop()) as listing:
            for entry in listing:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                yield entry


def _stats(root: Path) -> Iterator[os.stat_result]:
    for entry in entries(root):
        with suppress(OSError):
            yield entry.stat(follow_symlinks=False)


def fingerprint(root: Path) -> int:
    """Changes when anything beneath `root` is written, added or removed."""
    return sum(hash((item.st_ino, item.st_ctime_ns, item.st_size)) for item in _stats(root))


class Gauge:
    """The size of one folder, for the jobs at work in it. Those that ask during a walk share its result."""

    def __init__(self, folder: Path, walkers: ThreadPoolExecutor) -> None:
        self.folder, self.users = folder, 0
        self._walkers = walkers
        self.latest: Pending[int] | None = None

    def measure(self) -> Pending[int]:
        if not self.latest or self.latest.messages:
            self.latest = Pending()
            self._walkers.submit(self._walk, self.latest)
        return self.latest

    def _walk(self, result: Pending[int]) -> None:
        wanted = takewhile(lambda _: self.users, _stats(self.folder))
        result.post(sum(max(item.st_size, item.st_blocks * 512) // max(item.st_nlink, 1) for item in wanted))


class DiskUsage:
    """Holds one Gauge for each folder that jobs are using, and the two threads that walk them."""

    def __init__(self) -> None:
        self._walkers = ThreadPoolExecutor(2, "mur-disk")
        self._gauges: dict[Path, Gauge] = {}

    @contextmanager
    def gauge(self, folder: Path) -> Iterator[Gauge]:
        gauge = self._gauges.setdefault(folder, Gauge(folder, self._walkers))
        gauge.users += 1
        try:
            yield gauge
        finally:
            gauge.users -= 1
            if not gauge.users:
                del self._gauges[folder]
