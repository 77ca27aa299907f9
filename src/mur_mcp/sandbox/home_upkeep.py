"""Listing, bounding and removing the projects' lasting folders."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mur_mcp.files import try_lock
from mur_mcp.records.folder import remove_tree
from mur_mcp.sandbox.policy import entries_of, homes_folder, is_tools
from mur_mcp.sandbox.project_home import CACHES, disk_size, last_use

_PARTS = ("tmp", "var-tmp", "home")


class LastingFolder(NamedTuple):
    """One project's, as `gc` lists it."""

    # Empty for the one that scratch jobs share.
    project: str
    folder: Path
    size: int
    # Plain files that jobs made in ~. They are removed only by hand.
    kept: tuple[str, ...]


def lasting_folders(mur_home: Path) -> list[LastingFolder]:
    return [
        LastingFolder(os.fsdecode(mark.read_bytes()), mark.parent, disk_size(mark.parent), _kept(mark.parent))
        for mark in sorted(homes_folder(mur_home).glob("*/project"))
    ]


def collect_homes(mur_home: Path, keep: float, most_bytes: int) -> None:
    """Removes those that no job has used for `keep` seconds, and trims the others."""
    # A store may hold one package cache for each capsule, which nothing reads.
    remove_tree(mur_home / "mcp/caches")
    for top in [mark.parent for mark in homes_folder(mur_home).glob("*/lock")]:
        with suppress(FileNotFoundError), open(top / "lock", "ab") as lock:
            if try_lock(lock.fileno()) and time.time() - last_use(top) / 1e9 > keep:
                for part in (top / name for name in (*_PARTS, "overlays")) if _kept(top) else (top,):
                    remove_tree(part)
        trim(top, most_bytes)


def trim(top: Path, most_bytes: int) -> int:
    """Removes the oldest of /tmp, then caches, then the rest of the home, until it fits. Returns its size."""
    if (size := disk_size(*(top / name for name in _PARTS))) <= most_bytes:
        return size
    ranked = []
    for part in _PARTS:
        for entry in entries_of(f"{top}/{part}"):
            rank = 0 if part != "home" else 1 if entry.name in CACHES else 2
            with suppress(OSError):
                if not rank or is_tools(entry.name):
                    ranked.append((rank, entry.stat(follow_symlinks=False).st_ctime_ns, Path(entry.path)))
    for _, _, path in sorted(ranked):
        if size > most_bytes:
            size -= disk_size(path)
            with suppress(OSError):
                path.unlink() if path.is_symlink() or not path.is_dir() else remove_tree(path)
    return size


def _kept(top: Path) -> tuple[str, ...]:
    return tuple(map(str, top.glob("kept/*/*")))
