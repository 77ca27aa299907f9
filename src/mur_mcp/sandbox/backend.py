"""What a back end must do. Inherit from these two, and override what the back end adds."""

import os
import socket
from typing import ClassVar, Protocol

from mur_mcp.config.capabilities import Network
from mur_mcp.process.spawner import Launch, Spawner
from mur_mcp.sandbox.policy import Policy


class Confinement(Protocol):
    """One policy in force. The sandboxes narrowed from a job's each have their own."""

    # The job's $HOME and $TMPDIR, by the paths that it sees.
    home: str
    tmp: str

    async def wrap(self, launch: Launch) -> Launch:
        """Adds to a launch whatever confines it."""

    async def root(self) -> int | None:
        """A descriptor of the job's `/`, where that is not the server's. It stays the confinement's."""
        return None

    async def listener(self) -> socket.socket | None:
        """A new listening socket that the job can reach at 127.0.0.1. None if it has no network at all."""
        return None

    async def private_socket(self, family: int) -> socket.socket | None:
        """A new TCP socket on the job's loopback, if that is not the host's."""
        return None

    async def open_terminal(self) -> tuple[int, int]:
        """A pty's two ends: ours, and the process's."""
        return os.openpty()

    async def process_mark(self) -> str:
        """Tells the job's processes where no cgroup holds them: their $TMPDIR, or their pid namespace."""
        return self.tmp

    async def close(self, *, emptied: bool) -> None:
        """Called after the job's processes were killed. `emptied` says that none can be left."""


class Backend(Protocol):
    """Enforces policies on the processes of one fork server."""

    name: ClassVar[str]
    # Whether it can show a job other files than the host has at a path: views, /tmp, a sealed root.
    remaps: ClassVar[bool] = False
    # Whether it can keep a job to a proxy, and whether it can give one a loopback of its own.
    proxies: ClassVar[bool] = False
    private_loopback: ClassVar[bool] = False

    async def start(self, spawner: Spawner) -> None:
        """Raises OSError, with the reason, where this back end cannot work."""

    def confines(self) -> bool:
        """Whether files and the network are both confined, which is `scoped` containment."""
        return True

    def tier(self) -> str:
        """The mechanisms in use, for the trace."""
        return self.name

    def gaps(self) -> list[str]:
        """What this machine keeps it from enforcing. Every job is warned of these."""
        return []

    def socket_gaps(self, network: Network) -> list[str]:
        """The ways in which a job with these grants can reach Unix sockets that were not granted."""
        return []

    def confine(self, policy: Policy, outer: Confinement | None) -> Confinement:
        """`outer` is the job's own confinement, for a sandbox narrowed from it. They share their folders."""

    def tidy(self) -> None:
        """Called every few seconds after jobs have run, to drop what was kept for reuse."""
        return
