"""Without a cgroup: finding and measuring a job's processes as well as that can be done."""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil


def find(leaders: Collection[int], mark: str | None) -> list[int]:
    """Those in these sessions or with this mark (a $HOME or a pid namespace), and their descendants."""
    found = [process for process in psutil.process_iter() if _belongs(process, leaders, mark)]
    for process in list(found):
        with suppress(psutil.Error):
            found += [
                child for child in process.children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE
            ]
    return list({process.pid for process in found})


def memory_of(pids: Collection[int]) -> int:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def _belongs(process: psutil.Process, leaders: Collection[int], mark: str | None) -> bool:
    try:
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if mark and mark.startswith("pid:"):
            # The namespace's first process is a fork of the fork server, and not the job's.
            ours = any(word.endswith("fork_server.py") for word in process.cmdline()[3:4])
            return os.readlink(f"/proc/{process.pid}/ns/pid") == mark and not ours
        return os.getsid(process.pid) in leaders or bool(mark and process.environ().get("HOME") == mark)
    except (OSError, psutil.Error):
        return False
