"""Whether a TCP port is held by one of some processes, in whichever network they have."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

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
    for pid in pids:
        with suppress(psutil.Error):
            connections = psutil.Process(pid).net_connections("tcp")
            if any(each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) for each in connections):
                return True
    return False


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
