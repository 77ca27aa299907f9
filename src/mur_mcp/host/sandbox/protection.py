"""What this kernel enforces of a capsule's grants, and what it does not."""

from dataclasses import dataclass
from typing import Any

from mur_mcp.config.capabilities import Capabilities, Network
from mur_mcp.errors import MurError, warning
from mur_mcp.host import kernel
from mur_mcp.host.cgroups.scopes import Scope
from mur_mcp.host.sandbox import landlock_rules as landlock
from mur_mcp.host.sandbox import seccomp

WAY_OUT = (
    "a job with Unix sockets can ask the systemd user manager (systemd-run --user) to start a process "
    f"outside its cgroup and confinement; closing that needs Landlock ABI {landlock.UNIX_ABI}"
)
_LEVELS = ("advisory", "scoped", "sealed")


def socket_filter(network: Network) -> bytes:
    """Where Landlock cannot tell a job's own Unix sockets from the host's, it has all or none."""
    unix = bool(network.unix_sockets) or landlock.abi() >= landlock.UNIX_ABI
    return seccomp.for_sockets(internet=network.open, unix=unix)


def kernel_gaps() -> list[str]:
    if not landlock.abi():
        return ["there is no Landlock, so a job's processes can read and write whatever the user can"]
    gaps = {
        "a job can truncate files outside its folders": landlock.abi() < landlock.TRUNCATE_ABI,
        "a job can signal the server and the user's other processes": landlock.abi() < landlock.SCOPES_ABI,
    }
    return [gap for gap, present in gaps.items() if present]


@dataclass(frozen=True)
class Protection:
    grants: Capabilities
    starts_processes: bool

    @property
    def gaps(self) -> list[str]:
        if not self.starts_processes:
            return []
        unfiltered = [] if seccomp.available() else ["there is no seccomp, so the network cannot be closed"]
        return kernel_gaps() + unfiltered

    @property
    def achieved(self) -> str:
        confined = not self.starts_processes or (landlock.abi() and seccomp.available())
        return "scoped" if confined else "advisory"

    @property
    def shortfall(self) -> str | None:
        floor = self.grants.containment or "advisory"
        if _LEVELS.index(floor) <= _LEVELS.index(self.achieved):
            return None
        return "sealed containment is unavailable in mur-mcp" if floor == "sealed" else "; ".join(self.gaps)

    def require_floor(self) -> None:
        if reason := self.shortfall:
            raise MurError("E-CAP-003", f"containment: {self.grants.containment} is not met: {reason}")

    def warnings(self) -> list[str]:
        found = [warning("W-SEC-001", "; ".join(gaps))] if (gaps := self.gaps) else []
        network = self.grants.network
        if self.starts_processes and network.allow and not network.open:
            what = "network.allow lists hosts, which governs the model endpoint; subprocesses get no network"
            found.append(warning("W-SEC-003", what))
        return found

    def describe(self, scope: Scope | None) -> dict[str, Any]:
        """Murmur's `effective_grants`, with what is not enforced added."""
        grants = self.grants
        tier = "landlock+seccomp" if landlock.abi() else "seccomp-only"
        sockets_open = grants.network.unix_sockets or not seccomp.available()
        way_out = (
            kernel.LINUX and self.starts_processes and sockets_open and landlock.abi() < landlock.UNIX_ABI
        )
        described = {
            "declared_containment": grants.containment,
            "achieved_containment": self.achieved,
            "floor_met": not self.shortfall,
            "enforcement_tier": tier if seccomp.available() else "none",
            "landlock_abi": landlock.abi(),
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
            "not_enforced": self.gaps + [WAY_OUT] * bool(way_out),
        }
        return described | ({"shortfall_reason": self.shortfall} if self.shortfall else {})

    def _io_max(self, scope: Scope | None) -> dict[str, Any]:
        declared = {"declared_bytes_per_sec": self.grants.resources.cgroup_io_bytes_per_sec}
        if not self.starts_processes:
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
