"""The back end for Linux without namespaces: Landlock for files and signals, seccomp for sockets.

It uses whichever of the two the kernel has, so with neither it is also how a job runs unconfined.
"""

import os
from io import FileIO
from weakref import WeakKeyDictionary

from mur_mcp.config.capabilities import Network
from mur_mcp.process import kernel, seccomp
from mur_mcp.process.spawner import Launch, Spawner
from mur_mcp.sandbox import landlock_rules, mounts
from mur_mcp.sandbox.access import CHANGE, LIST, NONE, WRITE, access_at
from mur_mcp.sandbox.backend import Backend, Confinement
from mur_mcp.sandbox.landlock_rules import CONNECT, UNIX_ABI, PathRules, abi, rights_for
from mur_mcp.sandbox.own_folders import ShortTmp, furnish_home
from mur_mcp.sandbox.policy import SERVICE_MANAGERS, Policy, SharedRules

WAY_OUT = (
    "a job with Unix sockets can ask the systemd user manager (systemd-run --user) to start a process "
    f"outside its cgroup and confinement; closing that needs namespaces or Landlock ABI {UNIX_ABI}"
)
ON_WINDOWS = "a Windows drive, where Landlock is reported to deny what it grants"
OFF_WINDOWS = "keep the project and $MUR_HOME in WSL's own file system, such as ~"
_EVERYTHING = rights_for(WRITE) | CONNECT


class Landlock(Backend):
    """Stacks two rulesets. The large one leaves the private folders to the job's, and serves many jobs."""

    name = "landlock"

    def __init__(self) -> None:
        self._layers: WeakKeyDictionary[SharedRules, dict[bool, tuple[FileIO, PathRules]]] = (
            WeakKeyDictionary()
        )
        self._around_private: PathRules | None = None

    async def start(self, spawner: Spawner) -> None:
        """It needs nothing of the fork server, and names what the kernel lacks in `gaps`."""

    def confines(self) -> bool:
        return bool(abi()) and seccomp.available()

    def tier(self) -> str:
        return "none" if not seccomp.available() else "landlock+seccomp" if abi() else "seccomp-only"

    def gaps(self) -> list[str]:
        gaps = {
            "there is no Landlock, so a job's processes can read and write whatever the user can": not abi(),
            "a job can truncate files outside its folders": 0 < abi() < landlock_rules.TRUNCATE_ABI,
            "a job can signal the server and the user's other processes": 0
            < abi()
            < landlock_rules.SCOPES_ABI,
            "there is no seccomp, so the network cannot be closed": not seccomp.available(),
        }
        return [gap for gap, present in gaps.items() if present]

    def socket_gaps(self, network: Network) -> list[str]:
        has_sockets = network.unix_sockets or not seccomp.available()
        return [WAY_OUT] if kernel.LINUX and has_sockets and abi() < UNIX_ABI else []

    def confine(self, policy: Policy, outer: Confinement | None) -> Confinement:
        return LandlockConfinement(self, policy, outer)

    def rulesets(self, policy: Policy, tmp: str) -> tuple[int, int]:
        """New descriptors, for the caller to close."""
        own = policy.own | {tmp: access_at(policy.own, str(policy.spec.tmp))}
        # Each command is its own Landlock domain, and must reach the sockets that the job's others made.
        rights = {path: rights_for(access) | CONNECT * bool(access & CHANGE) for path, access in own.items()}
        if not (self._around_private and self._around_private.fresh()):
            # Names in the short temporary folders stay visible: hiding them would close /var to `ls`.
            closed = dict(zip(policy.private, (NONE, rights_for(LIST)), strict=True))
            self._around_private = PathRules({"/": _EVERYTHING} | closed)
            self._around_private.hold_open()
        shared = self._shared_ruleset(policy)
        parts = [self._around_private, PathRules(rights)]
        return os.dup(shared.fileno()), landlock_rules.ruleset(parts, abstract_sockets=True)

    def _shared_ruleset(self, policy: Policy) -> FileIO:
        shared, connects = policy.shared(), policy.network.unix_sockets is True
        layers = self._layers.setdefault(shared, {})
        if connects not in layers or not layers[connects][1].fresh():
            rights = {path: rights_for(access) for path, access in shared.rules.items()}
            parts = [PathRules(rights | dict.fromkeys(policy.private, _EVERYTHING))]
            if connects and abi() >= UNIX_ABI:
                parts.append(PathRules({"/": CONNECT} | dict.fromkeys(SERVICE_MANAGERS + shared.denied, 0)))
            layers[connects] = FileIO(landlock_rules.ruleset(parts, abstract_sockets=connects)), parts[0]
        return layers[connects][0]


class LandlockConfinement(Confinement):
    def __init__(self, backend: Landlock, policy: Policy, outer: Confinement | None) -> None:
        self._backend, self._policy = backend, policy
        if outer:
            self._short, self.home, self.tmp = None, outer.home, outer.tmp
        else:
            self.home, self._short = furnish_home(policy), ShortTmp(policy)
            self.tmp = self._short.path

    async def wrap(self, launch: Launch) -> Launch:
        network = self._policy.network
        # Where Landlock cannot tell a job's own Unix sockets from the host's, it has all or none.
        unix = bool(network.unix_sockets) or abi() >= UNIX_ABI
        return launch._replace(
            seccomp=seccomp.for_sockets("all" if network.open else "none", unix=unix),
            rulesets=self._backend.rulesets(self._policy, self.tmp) if abi() else (),
        )

    async def close(self, *, emptied: bool) -> None:
        if self._short:
            await self._short.remove()


def windows_drive(path: str) -> str | None:
    """The Windows drive that holds `path` under WSL. Landlock's grants are reported to fail there."""
    if not abi() or "microsoft" not in os.uname().release.lower():
        return None
    mount = mounts.holding(path)
    return mount.point if mount.type in ("9p", "drvfs", "virtiofs") else None
