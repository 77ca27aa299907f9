"""What a back end must do, and what the chosen one enforces of a capsule's grants."""

import os
import socket
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from mur_mcp.config.capabilities import Capabilities, Network
from mur_mcp.errors import warning
from mur_mcp.process import kernel
from mur_mcp.process.spawner import Launch, Spawner
from mur_mcp.sandbox import landlock_rules
from mur_mcp.sandbox.cgroups.delegation import Launcher
from mur_mcp.sandbox.cgroups.scopes import Scope
from mur_mcp.sandbox.policy import Policy

DOCTOR = "run `mur-mcp doctor` for the fix"
_LEVELS = ("advisory", "scoped", "sealed")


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

    async def proxy_listener(self) -> socket.socket | None:
        """A listening socket on the job's loopback, if its only way out is a proxy that serves it."""
        return None

    async def private_socket(self, family: int) -> socket.socket | None:
        """A new TCP socket on the job's loopback, if that is not the host's."""
        return None

    async def open_terminal(self) -> tuple[int, int]:
        """A pty's two ends: ours, and the process's."""
        return os.openpty()

    async def process_mark(self) -> str:
        """What tells the job's processes where no cgroup holds them: their $HOME, or their pid namespace."""
        return self.home

    def wrote_tmp(self) -> bool:
        return False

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


@dataclass(eq=False)
class Enforcer:
    """A fork server, with its cgroups and the back end that confines its processes."""

    launcher: Launcher
    backend: Backend
    # The value of `host.sandbox` that it was chosen under.
    asked: str
    # Why each better back end is not in use.
    rejected: dict[str, str]
    # What the probe found wrong with this one.
    fault: str | None = None

    def confines(self) -> bool:
        return self.backend.confines() and not self.fault

    def gaps(self) -> list[str]:
        failed = [f"the sandbox failed its self-check: {self.fault}"] if self.fault else []
        if not kernel.LINUX:
            failed += [f"the {name} sandbox cannot be used: {why}" for name, why in self.rejected.items()]
        return self.backend.gaps() + failed

    @property
    def why_no_namespaces(self) -> str:
        if why := self.rejected.get("namespaces"):
            return f"namespaces cannot be used here ({why})"
        return f"host.sandbox is {self.asked}" if kernel.LINUX else "only Linux has namespaces"

    @property
    def namespaces_remedy(self) -> str:
        if not kernel.LINUX:
            return "run the server on Linux"
        return DOCTOR if "namespaces" in self.rejected else "remove `sandbox` from `host` in config.yaml"


@dataclass(frozen=True)
class Protection:
    """The containment that a capsule gets here, with its warnings and its record for the trace."""

    grants: Capabilities
    starts_processes: bool
    # None where the capsule needs no back end.
    enforcer: Enforcer | None

    @property
    def gaps(self) -> list[str]:
        return self.enforcer.gaps() if self.enforcer and self.starts_processes else []

    @property
    def achieved(self) -> str:
        if self.enforcer and self.enforcer.backend.remaps and self.grants.containment == "sealed":
            return "sealed"
        confined = not (self.enforcer and self.starts_processes) or self.enforcer.confines()
        return "scoped" if confined else "advisory"

    @property
    def shortfall(self) -> str | None:
        floor = self.grants.containment or "advisory"
        if not self.enforcer or _LEVELS.index(floor) <= _LEVELS.index(self.achieved):
            return None
        if floor == "sealed":
            return f"it needs namespaces, and {self.enforcer.why_no_namespaces}"
        return "; ".join(self.gaps)

    def warnings(self) -> list[str]:
        found = [warning("W-SEC-001", "; ".join(gaps))] if (gaps := self.gaps) else []
        network, enforcer = self.grants.network, self.enforcer if self.starts_processes else None
        if enforcer and network.allow and not (network.open or enforcer.backend.proxies):
            what = "network.allow lists hosts, which governs the model endpoint; subprocesses get no network"
            found.append(warning("W-SEC-003", f"{what}, since {enforcer.why_no_namespaces}"))
        return found

    def describe(self, scope: Scope | None) -> dict[str, Any]:
        """Murmur's `effective_grants`, with what is not enforced added."""
        grants = self.grants
        backend = self.enforcer.backend if self.enforcer and self.starts_processes else None
        described = {
            "declared_containment": grants.containment,
            "achieved_containment": self.achieved,
            "floor_met": not self.shortfall,
            "backend": backend and backend.name,
            "enforcement_tier": backend.tier() if backend else "none",
            "landlock_abi": landlock_rules.abi(),
            "filesystem_scope": grants.filesystem.scope,
            "read_only": grants.filesystem.read_only,
            "workdir_exec": grants.filesystem.workdir_exec,
            "network_allow": grants.network.allow,
            "unix_sockets": grants.network.unix_sockets,
            "shell_allow": grants.shell.allow,
            "spawn_allow": grants.spawn.allow,
            "env_allow": grants.env.allow,
            "interpreter_runtime_grants": (),
            "staged_runtime_grants": (),
            "resources": vars(grants.resources),
            "cgroup": scope and {"version": scope.tree.version, "route": scope.tree.route},
            "io_max": self._io_max(scope),
            "not_enforced": self.gaps + (backend.socket_gaps(grants.network) if backend else []),
        }
        return described | ({"shortfall_reason": self.shortfall} if self.shortfall else {})

    def _io_max(self, scope: Scope | None) -> dict[str, Any]:
        declared = {"declared_bytes_per_sec": self.grants.resources.cgroup_io_bytes_per_sec}
        if not (self.starts_processes and kernel.LINUX):
            return declared | {"status": "not-required"}
        if not scope:
            return declared | {"status": "not-probed", "reason": "there is no cgroup to probe"}
        if scope.io_problem:
            return declared | {"status": "unavailable", "reason": scope.io_problem}
        return declared | {"status": "enforced"}


def io_warnings(scope: Scope | None) -> list[str]:
    if not (scope and scope.io_problem):
        return []
    return [warning("W-SEC-021", f"cgroup_io_bytes_per_sec is not applied: {scope.io_problem}")]
