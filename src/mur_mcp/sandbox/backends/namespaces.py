"""The back end for Linux with user namespaces: a job has its own mounts, pids, ptys and, if need be, network.

The mounts that running jobs have in common are made once, as a template that each of them copies.
"""

import fcntl
import itertools
import os
import socket
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from io import FileIO
from typing import Any

from mur_mcp.config.capabilities import Network
from mur_mcp.process import seccomp
from mur_mcp.process.helper.mount_calls import NO_DEVICES, NO_EXEC, STAGE
from mur_mcp.process.spawner import Launch, Spawner
from mur_mcp.sandbox import file_tree, landlock_rules
from mur_mcp.sandbox.backend import Backend, Confinement
from mur_mcp.sandbox.file_tree import TMPDIR, FileTree, MountStep
from mur_mcp.sandbox.landlock_rules import CONNECT, REFER, SCOPES_ABI, UNIX_ABI, abi
from mur_mcp.sandbox.policy import CHANGE, Overlay, Policy, inode

# Root owns these, so its jobs could change the kernel's settings without any capability.
_ROOT_WRITES_IN_PROC = "sys sysrq-trigger irq bus fs acpi scsi asound mtrr dynamic_debug"
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441


@dataclass(eq=False)
class Kept:
    """A namespace or a staged mount. It is dropped with its last user."""

    key: int
    # What it uses in turn.
    needs: Sequence["Kept"]
    users: int = 1
    name: Hashable = None

    @property
    def staged(self) -> str:
        return f"{STAGE}/{self.key}"

    def again(self) -> "Kept":
        """Counts one more user."""
        self.users += 1
        return self


class Keeper:
    """Orders namespaces and mounts from the fork server without waiting, and counts their users."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._keys = itertools.count()
        self._named: dict[Hashable, Kept] = {}

    def new(self, kind: str, *arguments: object, needs: Sequence[Kept] = ()) -> Kept:
        """Takes over the caller's use of `needs`."""
        kept = Kept(next(self._keys), needs)
        self._spawner.tell("keep", (kept.key, kind, arguments))
        return kept

    def shared(self, name: Hashable, make: Callable[[], Kept]) -> Kept:
        if name in self._named:
            return self._named[name].again()
        self._named[name] = kept = make()
        kept.name = name
        return kept

    def release(self, *used: Kept) -> None:
        keys, pending = [], list(used)
        for kept in pending:
            kept.users -= 1
            if not kept.users:
                self._named.pop(kept.name, None)
                keys.append(kept.key)
                pending += kept.needs
        if keys:
            self._spawner.tell("drop", keys)

    def refresh(self, kept: Kept) -> None:
        """An overlay does not notice changes to its layers. It is told to look again as each job starts."""
        if isinstance(kept.name, tuple) and kept.name[0] == "overlay":
            self._spawner.tell("refresh", kept.key)

    async def lend(self, what: str, kept: Kept, family: int = 0) -> int:
        """A descriptor of the `namespace`, of the `root` in it, or of a new `socket` in it."""
        descriptor = await self._spawner.ask("lend", (what, kept.key, int(family)))
        assert descriptor is not None
        return descriptor

    async def settle(self) -> None:
        """Returns once all that was released is gone."""
        if self._spawner.alive:
            await self._spawner.ask("nothing")


class Namespaces(Backend):
    """Holds what jobs share: templates, overlays and idle pid namespaces."""

    name = "namespaces"
    remaps = proxies = private_loopback = True

    def __init__(self) -> None:
        self.keeper: Keeper
        self.idle_pids: list[Kept] = []
        self._last_template: list[Kept] = []

    async def start(self, spawner: Spawner) -> None:
        if not seccomp.available():
            raise OSError("there is no seccomp to keep a job out of cgroup namespaces")
        await spawner.ask("isolate")
        self.keeper = Keeper(spawner)

    def confines(self) -> bool:
        return True

    def gaps(self) -> list[str]:
        return []

    def tier(self) -> str:
        return "namespaces+seccomp" + "+landlock" * (abi() >= SCOPES_ABI)

    def socket_gaps(self, network: Network) -> list[str]:
        late = (
            "a Unix socket that the host makes after a job has started is within its reach, unless it lies "
            "in /run, /tmp or a closed folder"
        )
        gaps = {
            late: True,
            "the host's abstract Unix sockets are within reach": network.open and abi() < SCOPES_ABI,
        }
        return [gap for gap, present in gaps.items() if present and network.unix_sockets == "own"]

    def confine(self, policy: Policy, outer: Confinement | None) -> Confinement:
        assert outer is None or isinstance(outer, JobNamespaces)
        return JobNamespaces(self, policy, outer)

    def tidy(self) -> None:
        for spare in (self.idle_pids, self._last_template):
            while spare:
                self.keeper.release(spare.pop())

    def pids(self) -> Kept:
        if self.idle_pids:
            return self.idle_pids.pop()
        covered = _ROOT_WRITES_IN_PROC.split() if os.getuid() == 0 else []
        return self.keeper.new("pids", *(name for name in covered if os.path.exists(f"/proc/{name}")))

    def template(self, policy: Policy) -> Kept:
        """Shared by the running jobs for which all that goes into it is the same. The caller releases it."""
        spec, plan, sockets = policy.spec, policy.home_plan, file_tree.host_sockets()
        options = policy.network.unix_sockets is True, spec.capabilities.filesystem.workdir_exec
        name = policy.shared_key, options, plan, inode(plan.folder), *spec.views, sockets

        def make() -> Kept:
            needs: list[Kept] = []
            return self.new_mounts(None, needs, FileTree(policy, partial(self.stage, needs)).shared(sockets))

        template = self.keeper.shared(name, make)
        for kept in template.needs:
            self.keeper.refresh(kept)
        # The next job of a batch often starts just after the last has ended.
        if plan.folder != str(spec.home):
            earlier, self._last_template = self._last_template, [template.again()]
            self.keeper.release(*earlier)
        return template

    def new_mounts(self, base: Kept | None, needs: list[Kept], planned: list[MountStep]) -> Kept:
        mounts = list(map(tuple, planned))
        return self.keeper.new("mounts", base and base.key, [kept.key for kept in needs], mounts, needs=needs)

    def stage(self, needs: list[Kept], *order: Any) -> str:
        """Jobs share what they order alike: one upper folder must have one overlay, however many see it."""
        name = (*order[:2], inode(order[1])) if order[0] == "overlay" else order
        needs.append(self.keeper.shared(name, lambda: self.keeper.new(*order)))
        return needs[-1].staged


@cache
def _abstract_sockets_closed() -> int:
    return landlock_rules.ruleset([], abstract_sockets=False, handled=0)


class JobNamespaces(Confinement):
    """One policy's mounts and network. Those narrowed from it share its pids, terminals and home."""

    tmp = TMPDIR

    def __init__(self, backend: Namespaces, policy: Policy, outer: "JobNamespaces | None") -> None:
        self._backend, self._keeper, self._policy, self._outer = backend, backend.keeper, policy, outer
        template = backend.template(policy)
        self._pids: Kept = outer._pids if outer else backend.pids()
        self._ipc: Kept = outer._ipc.again() if outer else self._keeper.new("ipc")
        self.home: str = policy.home if policy.home_plan.mounted else policy.home_plan.folder
        needs = [template, self._pids.again()]
        planned = [
            MountStep("/proc", "bind", (self._pids.staged,), NO_DEVICES | NO_EXEC),
            MountStep("/dev/pts", "new", ("devpts", "ptmxmode=666", "mode=620")),
            *FileTree(policy, partial(backend.stage, needs)).own(),
        ]
        for number, mount in enumerate(planned):
            if outer and mount.kind == "new":  # it has the job's terminals and shared memory, not new ones
                planned[number] = mount._replace(kind="borrow", arguments=(outer._mounts.key, mount.at))
        self._mounts: Kept = backend.new_mounts(template, needs, planned)
        self._network: Kept | None = self._own_network()
        self._root: int | None = None

    def _own_network(self) -> Kept | None:
        network, key, outer = self._policy.network, self._policy.spec.loopback, self._outer
        # A narrowed sandbox with other hosts gets its own network, out of reach of the job's proxy.
        if outer and network.allow == outer._policy.network.allow:
            return outer._network and outer._network.again()
        if key and not outer:
            return self._keeper.shared(("loopback", key), lambda: self._keeper.new("network"))
        return None if network.open and not key else self._keeper.new("network")

    async def wrap(self, launch: Launch) -> Launch:
        sockets = self._policy.network.unix_sockets
        rulesets = []
        if sockets is False and abi() >= UNIX_ABI:
            rulesets.append(await self._own_sockets_alone())
        elif sockets is not True and not self._network and abi() >= SCOPES_ABI:
            rulesets.append(os.dup(_abstract_sockets_closed()))
        keys = tuple(kept.key for kept in (self._pids, self._ipc, self._network, self._mounts) if kept)
        unix = bool(sockets) or abi() >= UNIX_ABI
        filtered = seccomp.for_sockets("internet" if self._network else "all", unix=unix)
        views = self._policy.spec.views
        if any(isinstance(view, Overlay) for view in views) and seccomp.can_trap():
            from mur_mcp.sandbox.backends.removable import remove_overlay

            launch = launch._replace(traps=seccomp.trapping("rmdir"), on_call=partial(remove_overlay, views))
        return launch._replace(namespaces=keys, seccomp=filtered, rulesets=tuple(rulesets))

    async def _own_sockets_alone(self) -> int:
        """Landlock closes sockets that the host makes later too, at the price of nested mounts."""
        root, policy = f"/proc/self/fd/{await self.root()}", self._policy
        own = [path for path, access in policy.own.items() if access & CHANGE]
        rules = {f"{root}/.": REFER} | {
            f"{root}{path}": CONNECT for path in (TMPDIR, "/dev/shm", self.home, *own)
        }
        return landlock_rules.ruleset(
            landlock_rules.grants(rules), abstract_sockets=bool(self._network), handled=CONNECT | REFER
        )

    async def root(self) -> int:
        if self._root is None:
            descriptor = await self._keeper.lend("root", self._mounts)
            if self._root is None:
                self._root = descriptor
            else:
                os.close(descriptor)
        return self._root

    async def listener(self) -> socket.socket | None:
        listener = await self.private_socket(socket.AF_INET) or socket.socket()
        listener.bind(("127.0.0.1", 0))
        listener.listen(socket.SOMAXCONN)
        return listener

    async def private_socket(self, family: int) -> socket.socket | None:
        if not self._network:
            return None
        return socket.socket(fileno=await self._keeper.lend("socket", self._network, family))

    async def open_terminal(self) -> tuple[int, int]:
        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        ours = os.open("dev/pts/ptmx", flags, dir_fd=await self.root())
        fcntl.ioctl(ours, _TIOCSPTLCK, bytes(4))
        return ours, fcntl.ioctl(ours, _TIOCGPTPEER, flags)

    async def process_mark(self) -> str:
        with FileIO(await self._keeper.lend("namespace", self._pids)) as namespace:
            return f"pid:[{os.fstat(namespace.fileno()).st_ino}]"

    async def close(self, *, emptied: bool) -> None:
        if self._root is not None:
            os.close(self._root)
        self._keeper.release(*filter(None, (self._mounts, self._ipc, self._network)))
        if not self._outer and emptied:
            self._backend.idle_pids.append(self._pids)
        elif not self._outer:
            self._keeper.release(self._pids)
        if self._policy.spec.views:
            with suppress(OSError):
                await self._keeper.settle()
