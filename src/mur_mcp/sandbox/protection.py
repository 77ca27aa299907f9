"""What a back end enforces of a capsule's grants, and what it does not."""

from dataclasses import dataclass
from typing import Any

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.errors import MurError, warning
from mur_mcp.process import kernel
from mur_mcp.sandbox import landlock_rules
from mur_mcp.sandbox.cgroups.scopes import Scope
from mur_mcp.sandbox.choice import Enforcer

_LEVELS = ("advisory", "scoped", "sealed")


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
        return (
            f"it needs namespaces, and {self.enforcer.why_no_namespaces}"
            if floor == "sealed"
            else "; ".join(self.gaps)
        )

    def require_floor(self) -> None:
        if reason := self.shortfall:
            what = f"containment: {self.grants.containment} is not met: {reason}"
            if self.enforcer and self.grants.containment == "sealed":
                raise MurError(
                    "E-CAP-003", what, f"{self.enforcer.namespaces_remedy}, or lower `containment`"
                )
            raise MurError("E-CAP-003", what)

    def warnings(self) -> list[str]:
        found = [warning("W-SEC-001", "; ".join(gaps))] if (gaps := self.gaps) else []
        network, enforcer = self.grants.network, self.enforcer
        if (
            self.starts_processes
            and enforcer
            and network.allow
            and not (network.open or enforcer.backend.proxies)
        ):
            what = (
                "network.allow lists hosts, which governs the model endpoint; subprocesses get no network, "
                f"since {enforcer.why_no_namespaces}"
            )
            found.append(warning("W-SEC-003", what))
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
