"""What we ask of the kernel directly: its small files, the identity of a process, and rlimits."""

import os
import resource
import sys
from functools import cache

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
