"""Measuring folders, off the event loop."""

import asyncio
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_FRESH_SECS = 1.0


def _entries(root: Path) -> Iterator[os.stat_result]:
    folders = [str(root)]
    while folders:
        # Jobs add and remove files while we look.
        with suppress(OSError), os.scandir(folders.pop()) as listing:
            for entry in listing:
                with suppress(OSError):
                    yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)


def size_of(root: Path) -> int:
    return sum(max(item.st_size, item.st_blocks * 512) // max(item.st_nlink, 1) for item in _entries(root))


def fingerprint(root: Path) -> int:
    """Changes when anything beneath `root` is written, added or removed."""
    return sum(hash((item.st_ino, item.st_ctime_ns, item.st_size)) for item in _entries(root))


class DiskUsage:
    """Jobs that ask about the same folder at about the same time share one walk."""

    def __init__(self) -> None:
        self._walkers = ThreadPoolExecutor(2, "mur-disk")
        self._walks: dict[Path, Future[tuple[int, float]]] = {}

    async def shared_size(self, folder: Path) -> int:
        now = time.monotonic()
        self._walks = {
            key: walk
            for key, walk in self._walks.items()
            if not walk.done() or now - walk.result()[1] < _FRESH_SECS
        }
        if folder not in self._walks:
            self._walks[folder] = self._walkers.submit(lambda: (size_of(folder), time.monotonic()))
        walk = self._walks[folder]
        return (walk.result() if walk.done() else await asyncio.shield(asyncio.wrap_future(walk)))[0]

    async def sizes(self, *folders: Path) -> list[int]:
        return await asyncio.wrap_future(
            self._walkers.submit(lambda: [size_of(folder) for folder in folders])
        )
