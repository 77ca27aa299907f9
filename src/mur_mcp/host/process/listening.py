"""Whether one of some processes listens on a TCP port, in whichever network it has."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mur_mcp.host import kernel

_LISTEN = "0A"


def listens_on(pids: Collection[int], port: int) -> bool:
    if not kernel.LINUX:
        return _by_psutil(pids, port)
    listeners: dict[str, set[str]] = {}
    for pid in pids:
        with suppress(OSError):
            network = os.readlink(f"/proc/{pid}/ns/net")
            if network not in listeners:
                listeners[network] = _listeners(pid, port)
            for descriptor in os.listdir(f"/proc/{pid}/fd") if listeners[network] else ():
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}") in listeners[network]:
                        return True
    return False


def _listeners(pid: int, port: int) -> set[str]:
    """psutil would read the server's own network, which may not be the job's."""
    tables = [path for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return {f"socket:[{row[9]}]" for row in rows if row[3] == _LISTEN and row[1].endswith(f":{port:04X}")}


def _by_psutil(pids: Collection[int], port: int) -> bool:
    import psutil

    for pid in pids:
        with suppress(psutil.Error):
            connections = psutil.Process(pid).net_connections("tcp")
            if any(each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) for each in connections):
                return True
    return False
