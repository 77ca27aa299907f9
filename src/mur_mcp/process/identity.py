"""Telling a process from a later one with the same pid."""

from functools import cache

from mur_mcp.process import kernel


@cache
def _boot() -> str:
    return kernel.read("/proc/sys/kernel/random/boot_id")[:8]


def process_identity(pid: int) -> str | None:
    """None if there is no such process, or only its zombie."""
    if not kernel.LINUX:
        return _portable_identity(pid)
    # Ticks since boot: psutil's start time moves whenever the wall clock is set.
    try:
        fields = kernel.read(f"/proc/{pid}/stat").rpartition(") ")[2].split()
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
