"""Measuring folders, off the event loop."""

import math
import os
import time
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from mur_mcp.event_loop import Pending

# A result is shared for ten times as long as its walk took, so that walking never fills a core.
_FRESH_FACTOR, _LONGEST_FRESH_SECS = 10, 5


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


def size_of(root: Path) -> int:
    return sum(max(item.st_size, item.st_blocks * 512) // max(item.st_nlink, 1) for item in _stats(root))


def fingerprint(root: Path) -> int:
    """Changes when anything beneath `root` is written, added or removed."""
    return sum(hash((item.st_ino, item.st_ctime_ns, item.st_size)) for item in _stats(root))


class Walk:
    """One measurement of a folder, which goes on whoever waits for it."""

    def __init__(self, walkers: ThreadPoolExecutor, folder: Path) -> None:
        self.fresh_until = math.inf
        self._size: Pending[int] = Pending()
        walkers.submit(self._measure, folder)

    async def size(self) -> int:
        return await self._size.get()

    def _measure(self, folder: Path) -> None:
        started, size = time.monotonic(), size_of(folder)
        now = time.monotonic()
        self.fresh_until = now + min(_FRESH_FACTOR * (now - started), _LONGEST_FRESH_SECS)
        self._size.post(size)


class DiskUsage:
    """Jobs that ask about the same folder at about the same time share one walk."""

    def __init__(self) -> None:
        self._walkers = ThreadPoolExecutor(2, "mur-disk")
        # The oldest first.
        self._walks: OrderedDict[Path, Walk] = OrderedDict()

    def walk(self, folder: Path) -> Walk:
        now, walks = time.monotonic(), self._walks
        while walks and next(iter(walks.values())).fresh_until <= now:
            walks.popitem(last=False)
        if folder not in walks or walks[folder].fresh_until <= now:
            walks[folder] = Walk(self._walkers, folder)
            walks.move_to_end(folder)
        return walks[folder]

    async def sizes(self, *folders: Path) -> list[int]:
        found: Pending[list[int]] = Pending()
        self._walkers.submit(lambda: found.post([size_of(folder) for folder in folders]))
        return await found.get()
