"""Without a cgroup: finding a job's processes as well as that can be done."""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil

_SWEEPS = 5


def kill_strays(leaders: Collection[int], home: str | None) -> None:
    """Kills those in the job's sessions or with its HOME, and their descendants."""
    for _ in range(_SWEEPS):
        found = [process for process in psutil.process_iter() if _belongs(process, leaders, home)]
        for process in list(found):
            with suppress(psutil.Error):
                found += process.children(recursive=True)
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        if not found:
            return


def _belongs(process: psutil.Process, leaders: Collection[int], home: str | None) -> bool:
    try:
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        return os.getsid(process.pid) in leaders or bool(home and process.environ().get("HOME") == home)
    except (OSError, psutil.Error):
        return False
