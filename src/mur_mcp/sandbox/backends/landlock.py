"""The back end for Linux without namespaces: Landlock for files and signals, seccomp for the rest.

It uses whichever of the two the kernel has, so with neither it is also how a job runs unconfined.
"""

import os
import socket
from collections.abc import Hashable
from itertools import chain

from mur_mcp.config.capabilities import Network
from mur_mcp.process import kernel, seccomp
from mur_mcp.process.spawner import Launch, Spawner
from mur_mcp.sandbox import landlock_rules
from mur_mcp.sandbox.backend import Backend, Confinement
from mur_mcp.sandbox.backends.landlock_guard import CallGuard
from mur_mcp.sandbox.landlock_rules import (
    CONNECT,
    SCOPES_ABI,
    TRUNCATE_ABI,
    UNIX_ABI,
    HeldRules,
    abi,
    grants,
    rights_for,
)
from mur_mcp.sandbox.own_folders import ShortTmp
from mur_mcp.sandbox.policy import (
    CHANGE,
    LIST,
    NONE,
    SERVICE_MANAGERS,
    SHORT_TMP,
    Policy,
    Rules,
    access_at,
    inside,
)

WAY_OUT = (
    "a job with Unix sockets can ask the systemd user manager (systemd-run --user) to start a process "
    f"outside its cgroup and confinement; closing that needs namespaces, Landlock ABI {UNIX_ABI} "
    "or pidfd_getfd"
)
_UNGUARDED = (
    "seccomp cannot hand calls to the server here, so a job can chmod or touch any file of the user's"
)
# Names in the short temporary folders stay visible: hiding them would close /var to `ls`.
_SHORT_TMP_NAMES = {SHORT_TMP: LIST}
ON_WINDOWS = "a Windows drive, where Landlock is reported to deny what it grants"
OFF_WINDOWS = "keep the project and $MUR_HOME in WSL's own file system, such as ~"


class Landlock(Backend):
    """Gives each process one ruleset, made from its policy."""

    name = "landlock"

    def __init__(self) -> None:
        self._held: tuple[Hashable, HeldRules] | None = None

    async def start(self, spawner: Spawner) -> None:
        """It needs nothing of the fork server, and names what the kernel lacks in `gaps`."""

    def confines(self) -> bool:
        return bool(abi()) and seccomp.available()

    def tier(self) -> str:
        return "none" if not seccomp.available() else "landlock+seccomp" if abi() else "seccomp-only"

    def gaps(self) -> list[str]:
        version = abi()
        gaps = {
            "there is no Landlock, so a job can read and write whatever the user can": not version,
            "a job can truncate files outside its folders": 0 < version < TRUNCATE_ABI,
            "a job can signal the server and the user's other processes": 0 < version < SCOPES_ABI,
            "there is no seccomp, so the network cannot be closed": not seccomp.available(),
        }
        return [gap for gap, present in gaps.items() if present]

    def socket_gaps(self, network: Network) -> list[str]:
        has_sockets = network.unix_sockets or not seccomp.available()
        found = [WAY_OUT] if kernel.LINUX and has_sockets and not _tells_sockets_apart() else []
        return found + [_UNGUARDED] * (bool(abi()) and not _guards())

    def confine(self, policy: Policy, outer: Confinement | None) -> Confinement:
        return LandlockConfinement(self, policy, outer)

    def tidy(self) -> None:
        if self._held:
            self._held[1].close()
        self._held = None

    def shared_rules(self, policy: Policy) -> HeldRules:
        """All but the job's own folders. The jobs of a batch have the same, so the last are kept."""
        key = policy.shared_key
        if not (self._held and self._held[0] == key and self._held[1].is_current()):
            self.tidy()
            rules = policy.reach.rules | dict.fromkeys(policy.private, NONE) | _SHORT_TMP_NAMES
            self._held = key, HeldRules(_as_rights(rules), kernel.most_jobs() // 2)
        return self._held[1]


def _as_rights(rules: Rules) -> dict[str, int]:
    return {path: rights_for(access) for path, access in rules.items()}


def _guards() -> bool:
    return bool(abi()) and seccomp.can_trap()


def _tells_sockets_apart() -> bool:
    return abi() >= UNIX_ABI or (_guards() and seccomp.can_trap_connections())


class LandlockConfinement(Confinement):
    """One policy as a Landlock ruleset, seccomp filters, and the guard that answers their traps."""

    def __init__(self, backend: Landlock, policy: Policy, outer: Confinement | None) -> None:
        self._backend, self._policy = backend, policy
        if outer:
            self._short, self.home, self.tmp = None, outer.home, outer.tmp
        else:
            self.home, self._short = policy.home_plan.folder, ShortTmp(policy)
            self.tmp = self._short.path
        self._private = policy.own | {self.tmp: policy.access(str(policy.spec.tmp))}
        self._rules = policy.rules | _SHORT_TMP_NAMES | self._private
        # Each command is its own Landlock domain, and must reach the sockets that the job's others made.
        self._own = [
            path
            for path, access in self._rules.items()
            if access & CHANGE and (policy.is_private(path) or path == str(policy.cwd))
        ]
        self._hosts_sockets = policy.network.unix_sockets is True
        self._closed = (*SERVICE_MANAGERS, *policy.denied, *policy.private)

    async def wrap(self, launch: Launch) -> Launch:
        network = self._policy.network
        # Where a job's own Unix sockets cannot be told from the host's, it has all or none.
        unix = bool(network.unix_sockets) or _tells_sockets_apart()
        if _guards():
            guard = CallGuard(self._may_change, self._may_connect, self._hosts_sockets)
            traps = seccomp.for_guard(connections=abi() < UNIX_ABI and seccomp.can_trap_connections())
            launch = launch._replace(traps=traps, on_call=guard)
        filtered = seccomp.for_sockets("all" if network.open else "none", unix=unix)
        return launch._replace(seccomp=filtered, rulesets=(self._ruleset(),) if abi() else ())

    async def listener(self) -> socket.socket | None:
        return socket.create_server(("127.0.0.1", 0)) if self._policy.network.open else None

    def _ruleset(self) -> int:
        """A new descriptor, for the caller to close."""
        parts = [
            self._backend.shared_rules(self._policy).grants(),
            grants(_as_rights(self._private)),
            grants(dict.fromkeys(self._own, CONNECT)),
        ]
        if self._hosts_sockets and abi() >= UNIX_ABI:
            parts.append(grants({"/": CONNECT} | dict.fromkeys(self._closed, 0)))
        return landlock_rules.ruleset(chain(*parts), abstract_sockets=self._hosts_sockets)

    def _may_change(self, path: str) -> bool:
        return bool(access_at(self._rules, path) & CHANGE)

    def _may_connect(self, path: str) -> bool:
        if self._may_change(path) and any(inside(path, folder) for folder in self._own):
            return True
        return self._hosts_sockets and not any(inside(path, folder) for folder in self._closed)

    async def close(self, *, emptied: bool) -> None:
        if self._short:
            await self._short.remove()


def windows_drive(path: str) -> str | None:
    """The Windows drive that holds `path` under WSL. Landlock's grants are reported to fail there."""
    if not abi() or "microsoft" not in os.uname().release.lower():
        return None
    mount = kernel.mount_holding(path)
    return mount.point if mount.type in ("9p", "drvfs", "virtiofs") else None
