"""Looking at processes from outside: their TCP ports and, where no cgroup says so, which are a job's."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mur_mcp.process import kernel

_LISTEN = "0A"


def listens_on(pids: Collection[int], port: int) -> bool:
    return _holds(pids, port, listening=True) if kernel.LINUX else _by_psutil(pids, port)


def connects_from(pids: Collection[int], port: int) -> bool:
    return _holds(pids, port, listening=False)


def _holds(pids: Collection[int], port: int, *, listening: bool) -> bool:
    sockets: dict[str, set[str]] = {}
    for pid in pids:
        with suppress(OSError):
            network = os.readlink(f"/proc/{pid}/ns/net")
            if network not in sockets:
                sockets[network] = _sockets(pid, port, listening)
            for descriptor in os.listdir(f"/proc/{pid}/fd") if sockets[network] else ():
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}") in sockets[network]:
                        return True
    return False


def _sockets(pid: int, port: int, listening: bool) -> set[str]:
    """psutil would read the server's own network, which may not be the job's."""
    tables = [path for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    rows = [row for row in rows if row[1].endswith(f":{port:04X}") and (row[3] == _LISTEN) == listening]
    # Two connections from one port number, on two loopback addresses, cannot be told apart: neither counts.
    if not listening and len({row[1] for row in rows if row[9] != "0"}) > 1:
        return set()
    return {f"socket:[{row[9]}]" for row in rows}


def _by_psutil(pids: Collection[int], port: int) -> bool:
    import psutil

    for pid in pids:
        with suppress(psutil.Error):
            connections = psutil.Process(pid).net_connections("tcp")
            if any(each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) for each in connections):
                return True
    return False


def strays(leaders: Collection[int], mark: str | None) -> list[int]:
    """Those in these sessions or with this mark (a $HOME or a pid namespace), and their descendants."""
    import psutil

    found = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if mark and mark.startswith("pid:"):
                belongs = os.readlink(f"/proc/{process.pid}/ns/pid") == mark and not _is_first(process.pid)
            else:
                belongs = os.getsid(process.pid) in leaders or process.environ().get("HOME", "") == mark
            if belongs:
                found |= {process.pid, *(child.pid for child in process.children(recursive=True))}
    return list(filter(kernel.process_identity, found))


def _is_first(pid: int) -> bool:
    """A pid namespace's first process is ours, and not the job's."""
    return bool(re.search(r"^NSpid:.*\t1$", kernel.read(f"/proc/{pid}/status"), re.MULTILINE))


def memory_of(pids: Collection[int]) -> int:
    import psutil

    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total
