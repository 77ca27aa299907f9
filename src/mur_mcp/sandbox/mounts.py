"""The mount table: where cgroups are, and which disk holds a folder."""

import os
import re
import stat
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mur_mcp.process import kernel


class Mount(NamedTuple):
    """One line of the mount table."""

    root: str
    point: str
    type: str
    source: str
    options: list[str]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def mounts() -> list[Mount]:
    found = []
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        before, _, after = line.partition(" - ")
        root, point = map(_unescaped, before.split(" ")[3:5])
        kind, source, options = after.split(" ")[:3]
        found.append(Mount(root, point, kind, _unescaped(source), options.split(",")))
    return found


def cgroups_of(pid: int) -> dict[str, str]:
    """The process's cgroup folders by v1 controller, with "" for v2."""
    folders, table = {}, mounts()
    for line in kernel.read(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for name in controllers.split(","):
            for mount in table:
                matches = (
                    mount.type == "cgroup" and name in mount.options if name else mount.type == "cgroup2"
                )
                if matches and Path(path).is_relative_to(mount.root) and ".." not in Path(path).parts:
                    folders[name] = str(Path(mount.point, Path(path).relative_to(mount.root)))
    return folders


def whole_disk(folder: Path) -> str:
    """`MAJOR:MINOR` of the disk beneath a folder that need not exist yet. Raises OSError if there is none."""
    try:
        device = os.stat(folder).st_dev
    except FileNotFoundError:
        return whole_disk(folder.parent)
    if device not in _DISKS:
        _DISKS[device] = _disk_at(folder.resolve(), device)
    return _DISKS[device]


_DISKS: dict[int, str] = {}


def holding(path: str | Path) -> Mount:
    above = [mount for mount in reversed(mounts()) if Path(path).is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point))


def _disk_at(folder: Path, device: int) -> str:
    mount = holding(folder)
    # By its source, because btrfs gives files a device number that is no disk's.
    if mount.source.startswith("/") and os.path.exists(mount.source):
        source = os.stat(mount.source)
        device = source.st_rdev if stat.S_ISBLK(source.st_mode) else device
    if not (disk := _disk_of(device)):
        raise OSError(f"{mount.point} is {mount.type}, which is on no block device")
    return disk


@lru_cache
def _disk_of(device: int) -> str | None:
    entry = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    disk = entry.parent if (entry / "partition").exists() else entry
    return (disk / "dev").read_text().strip() if (disk / "dev").exists() else None
