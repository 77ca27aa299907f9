"""Whether a connection on loopback comes from one of a job's own processes."""

import os
import socket
import struct
import sys
from collections.abc import Collection
from contextlib import suppress

from mur_mcp.process.inspection import connects_from

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_ANY_STATE = _NO_COOKIE = 0xFFFFFFFF
_INODE_AT = _HEADER.size + 68


def comes_from(client: socket.socket, pids: Collection[int]) -> bool:
    port = client.getpeername()[1]
    if sys.platform != "linux":
        return _by_psutil(port, pids)
    # The kernel's tables in /proc take milliseconds to read, so they are for the jobs' own networks alone.
    inode = _far_inode(client)
    held = any(_holds(pid, inode) for pid in pids) if inode else connects_from(pids, port)
    return held or any(map(_hides_its_sockets, pids))


def _far_inode(client: socket.socket) -> int | None:
    """Of the socket at the other end, if that is in the server's own network."""
    (far_host, far_port), (host, port) = client.getpeername(), client.getsockname()
    ends = struct.pack("!HH16s16s", far_port, port, socket.inet_aton(far_host), socket.inet_aton(host))
    query = struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY_STATE)
    query += ends + struct.pack("=III", 0, _NO_COOKIE, _NO_COOKIE)
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(
            _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + query
        )
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
        # With no such connection, the kernel answers with whatever listens on that port.
        connected = answer[_HEADER.size + 4 : _HEADER.size + 8] == ends[:4]
        if _HEADER.unpack_from(answer)[1] == _SOCK_DIAG_BY_FAMILY and connected:
            return int(struct.unpack_from("=I", answer, _INODE_AT)[0])
    return None


def _holds(pid: int, inode: int) -> bool:
    with suppress(OSError):
        for descriptor in reversed(os.listdir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") == f"socket:[{inode}]":
                    return True
    return False


def _hides_its_sockets(pid: int) -> bool:
    """A program that guards its keys forbids being traced, which also closes its descriptors to us."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as arguments:
        # A process that has exited is closed too, and has no arguments.
        return not os.access(f"/proc/{pid}/fd", os.R_OK) and bool(arguments.read(1))
    return False


def _by_psutil(port: int, pids: Collection[int]) -> bool:
    import psutil

    for pid in pids:
        with suppress(psutil.Error):
            if any(
                each.raddr and each.laddr[1] == port for each in psutil.Process(pid).net_connections("tcp")
            ):
                return True
    return False
