"""The mount table: where cgroups are, and which disk holds a folder."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from mur_mcp.process import kernel


class MountEntry(NamedTuple):
    """One line of the mount table."""

    root: str
    point: str
    type: str
    source: str
    options: list[str]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def mounts() -> list[MountEntry]:
    found = []
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        before, _, after = line.partition(" - ")
        root, point = map(_unescaped, before.split(" ")[3:5])
        kind, source, options = after.split(" ")[:3]
        found.append(MountEntry(root, point, kind, _unescaped(source), options.split(",")))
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


def holding(path: str | Path) -> MountEntry:
    above = [mount for mount in reversed(mounts()) if Path(path).is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point))


def whole_disk(folder: Path) -> str:
    """`MAJOR:MINOR` of the disk beneath a folder. Raises OSError if there is none."""
    mount, device = holding(folder.resolve()), folder.stat().st_dev
    # By its source, because btrfs gives files a device number that is no disk's.
    if mount.source.startswith("/") and Path(mount.source).is_block_device():
        device = os.stat(mount.source).st_rdev
    entry = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    disk = entry.parent if (entry / "partition").exists() else entry
    if not (disk / "dev").exists():
        raise OSError(f"{mount.point} is {mount.type}, which is on no block device")
    return (disk / "dev").read_text().strip()
