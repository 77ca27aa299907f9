"""What we ask of the kernel directly: its small files, a process's identity, rlimits and the mount table."""

import os
import re
import resource
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mur_mcp.config.capabilities import GIB, Resources

LINUX = sys.platform == "linux"

Rlimits = dict[int, tuple[int, int]]

_UNSCOPED_DATA_BYTES = 4 * GIB
_SPARE_FILES, _FILES_FOR_A_JOB = 128, 10


def read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def counters(path: str) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, read(path).splitlines())}


@cache
def _boot() -> str:
    return read("/proc/sys/kernel/random/boot_id")[:8]


def process_identity(pid: int) -> str | None:
    """None if there is no such process, or only its zombie."""
    if not LINUX:
        return _portable_identity(pid)
    # Ticks since boot: psutil's start time moves whenever the wall clock is set.
    try:
        fields = read(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else f"{_boot()}.{fields[19]}"


def _portable_identity(pid: int) -> str | None:
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    except psutil.Error:
        return None


def _clamped(kind: int, soft: int, hard: int) -> tuple[int, int]:
    ceiling = resource.getrlimit(kind)[1]
    return (soft, hard) if ceiling == resource.RLIM_INFINITY else (min(soft, ceiling), min(hard, ceiling))


def rlimits(resources: Resources, *, scoped: bool) -> Rlimits:
    wanted = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: resources.max_file_size_bytes,
        resource.RLIMIT_NOFILE: resources.max_open_files,
    }
    # macOS refuses a memory rlimit below what a process has already reserved, and does not enforce one.
    if LINUX and resources.memory_bytes:
        wanted[resource.RLIMIT_AS] = resources.memory_bytes
    elif LINUX and not scoped:
        wanted[resource.RLIMIT_DATA] = _UNSCOPED_DATA_BYTES
    if not scoped:
        wanted[resource.RLIMIT_NPROC] = _accounts_tasks() + resources.max_processes
    limits = {kind: _clamped(kind, value, value) for kind, value in wanted.items()}
    if seconds := resources.cpu_seconds:
        limits[resource.RLIMIT_CPU] = _clamped(resource.RLIMIT_CPU, seconds, seconds + 1)
    return limits


def _accounts_tasks() -> int:
    """What RLIMIT_NPROC is compared with: threads on Linux, processes elsewhere."""
    import psutil

    found = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
    ours = [info for info in found if info["uids"] and info["uids"].real == os.getuid()]
    return sum(info["num_threads"] or 1 for info in ours) if LINUX else len(ours)


def raise_own_file_limit() -> None:
    """Each running job holds several of the server's descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _clamped(resource.RLIMIT_NOFILE, 65536 if LINUX else 10240, 0)[0]
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def most_jobs() -> int:
    """How many jobs the descriptor limit allows at once, in the server and in the fork server alike."""
    raise_own_file_limit()
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(1, ((1 << 20 if soft == resource.RLIM_INFINITY else soft) - _SPARE_FILES) // _FILES_FOR_A_JOB)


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
    for line in read(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for name in controllers.split(","):
            for mount in table:
                matches = (
                    mount.type == "cgroup" and name in mount.options if name else mount.type == "cgroup2"
                )
                if matches and Path(path).is_relative_to(mount.root) and ".." not in Path(path).parts:
                    folders[name] = str(Path(mount.point, Path(path).relative_to(mount.root)))
    return folders


def mount_holding(path: str | Path) -> MountEntry:
    above = [mount for mount in reversed(mounts()) if Path(path).is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point))


def whole_disk(folder: Path) -> str:
    """`MAJOR:MINOR` of the disk beneath a folder. Raises OSError if there is none."""
    mount, device = mount_holding(folder.resolve()), folder.stat().st_dev
    # By its source, because btrfs gives files a device number that is no disk's.
    if mount.source.startswith("/") and Path(mount.source).is_block_device():
        device = os.stat(mount.source).st_rdev
    entry = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    disk = entry.parent if (entry / "partition").exists() else entry
    if not (disk / "dev").exists():
        raise OSError(f"{mount.point} is {mount.type}, which is on no block device")
    return (disk / "dev").read_text().strip()
