"""Looking at processes from outside: their sockets, their pipes, and whether they are at work."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mur_mcp.process import kernel

_LISTEN, _YET_TO_EXEC = "0A", 0x40


def listening_ports(pids: Collection[int]) -> set[int]:
    """In whichever network they have."""
    if kernel.LINUX:
        held = _open_files(pids)
        return {_port(row) for row in _tcp_rows(pids) if row[3] == _LISTEN and f"socket:[{row[9]}]" in held}
    import psutil

    ports = set()
    for pid in pids:
        with suppress(psutil.Error):
            connections = psutil.Process(pid).net_connections("tcp")
            ports |= {each.laddr.port for each in connections if each.laddr and each.status == "LISTEN"}
    return ports


def listens_on(pids: Collection[int], port: int) -> bool:
    return port in listening_ports(pids)


def connects_from(pids: Collection[int], port: int) -> bool:
    rows = [row for row in _tcp_rows(pids) if _port(row) == port and row[3] != _LISTEN and row[9] != "0"]
    # Two connections from one port number, on two loopback addresses, cannot be told apart: neither counts.
    if len({row[1] for row in rows}) != 1:
        return False
    return not _open_files(pids).isdisjoint(f"socket:[{row[9]}]" for row in rows)


def holds_abstract(pids: Collection[int], name: bytes) -> bool:
    """Whether one of them has bound this abstract Unix socket, and no other process has."""
    rows = (line.split(maxsplit=7) for line in Path("/proc/self/net/unix").read_bytes().split(b"\n"))
    shown = [name.replace(b"\0", b"@")]
    listening = {
        f"socket:[{row[6].decode(errors='replace')}]"
        for row in rows
        if row[7:] == shown and row[3] == b"00010000"
    }
    return bool(listening) and listening <= _open_files(pids)


def draining(pids: Collection[int], our_pipes: Collection[int]) -> set[int]:
    """Those whose input is a pipe that nobody writes to any more, and forks that may be about to read one."""
    written = set()
    for link, target in _descriptors(pids):
        with suppress(OSError):
            if target.startswith("pipe:") and os.lstat(link).st_mode & 0o200:
                written.add(target)
    found = set()
    for pid in pids:
        with suppress(OSError):
            fields = _stat(f"/proc/{pid}")
            # A filter may close its input before it has written the last of its output.
            has_input = os.path.lexists(f"/proc/{pid}/fd/0")
            if fields[0] in "RD" and (int(fields[6]) & _YET_TO_EXEC or not has_input):
                found.add(pid)
            source = os.readlink(f"/proc/{pid}/fd/0")
            if source.startswith("pipe:") and source not in written and int(source[6:-1]) not in our_pipes:
                found.add(pid)
    return found


def at_work(pids: Collection[int], *, sleeping_counts: bool) -> bool:
    """Whether one of them is computing, or waiting for the disk or, if that counts, for a timer."""
    for pid in pids if kernel.LINUX else ():
        with suppress(OSError):
            if any(_stat(f"/proc/{pid}/task/{task}")[0] in "RD" for task in os.listdir(f"/proc/{pid}/task")):
                return True
            if sleeping_counts and "nanosleep" in kernel.read(f"/proc/{pid}/wchan"):
                return True
    return False


def _stat(folder: str) -> list[str]:
    return kernel.read(f"{folder}/stat").rpartition(") ")[2].split()


def _descriptors(pids: Collection[int]) -> Iterator[tuple[str, str]]:
    for pid in pids:
        with suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    yield (link := f"/proc/{pid}/fd/{number}"), os.readlink(link)


def _open_files(pids: Collection[int]) -> set[str]:
    return {target for _, target in _descriptors(pids)}


def _tcp_rows(pids: Collection[int]) -> list[list[str]]:
    """psutil would read the server's own network, which may not be the job's."""
    networks: dict[str, list[str]] = {}
    for pid in pids:
        with suppress(OSError):
            if (network := os.readlink(f"/proc/{pid}/ns/net")) not in networks:
                tables = filter(os.path.exists, (f"/proc/{pid}/net/tcp", f"/proc/{pid}/net/tcp6"))
                networks[network] = [line for table in tables for line in kernel.read(table).splitlines()[1:]]
    return [line.split() for lines in networks.values() for line in lines]


def _port(row: list[str]) -> int:
    return int(row[1].rpartition(":")[2], 16)


def strays(leaders: Collection[int], mark: str | None) -> list[int]:
    """Those in these sessions or with this mark (a $TMPDIR or a pid namespace), and their descendants."""
    import psutil

    found = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if mark and mark.startswith("pid:"):
                belongs = os.readlink(f"/proc/{process.pid}/ns/pid") == mark and not _is_first(process.pid)
            else:
                belongs = os.getsid(process.pid) in leaders or mark in process.environ().values()
            if belongs:
                found |= {process.pid, *(child.pid for child in process.children(recursive=True))}
    return list(filter(kernel.process_identity, found))


def parents_first(pids: Iterable[int]) -> list[int]:
    """Their numbers do not tell, since those wrap around."""
    parents = {pid: _parent(pid) for pid in pids}
    ordered = [pid for pid, parent in parents.items() if parent not in parents]
    children = defaultdict(list)
    for pid, parent in parents.items():
        children[parent].append(pid)
    for pid in ordered:
        ordered += children[pid]
    return ordered


def _parent(pid: int) -> int:
    """0 once it has gone."""
    if kernel.LINUX:
        with suppress(OSError, IndexError):
            return int(_stat(f"/proc/{pid}")[1])
        return 0
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).ppid()
    return 0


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
