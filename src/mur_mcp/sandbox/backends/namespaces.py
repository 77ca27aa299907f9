"""The back end for Linux with user namespaces: a job has its own mounts, pids, ptys and, if need be, network.

A run's fixed mounts are made once, as a template that each job copies. Pid namespaces serve one job after
another. So a job costs one clone.
"""

import fcntl
import os
import resource
import socket
import time
from contextlib import suppress
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from mur_mcp.config.capabilities import Network
from mur_mcp.process import seccomp
from mur_mcp.process.helper.mount_calls import NO_DEVICES, NO_EXEC
from mur_mcp.process.kept import Keeper, Kept
from mur_mcp.process.spawner import Launch, Spawner
from mur_mcp.sandbox import file_tree, landlock_rules
from mur_mcp.sandbox.access import CHANGE, inside
from mur_mcp.sandbox.backend import Backend, Confinement
from mur_mcp.sandbox.file_tree import TMP_FOLDERS, TMPDIR, SharedTree
from mur_mcp.sandbox.landlock_rules import CONNECT, REFER, SCOPES_ABI, UNIX_ABI, PathRules, abi
from mur_mcp.sandbox.mount_plan import Mount, entries_of, flags_for
from mur_mcp.sandbox.own_folders import furnish_home
from mur_mcp.sandbox.policy import Policy, SharedRules
from mur_mcp.sandbox.spec import SandboxSpec, tmp_layer_files

# A template shows the host's sockets, masks and home entries as they were when it was made.
_TEMPLATE_SECS = 1.0
_MOST_TEMPLATES = 8
# Root owns these, so its jobs could change the kernel's settings without any capability.
_ROOT_WRITES_IN_PROC = (
    "sys",
    "sysrq-trigger",
    "irq",
    "bus",
    "fs",
    "acpi",
    "scsi",
    "asound",
    "mtrr",
    "dynamic_debug",
)
_LASTING_RLIMITS = {resource.RLIMIT_CORE, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE}
_FILES_TO_SPAWN = 1024
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441


class Template(NamedTuple):
    """A mount namespace that holds what a run's jobs have in common."""

    mounts: Kept
    skeleton: Kept
    tree: SharedTree
    made: float


class Namespaces(Backend):
    """Holds what jobs share: templates, overlays and idle pid namespaces."""

    name = "namespaces"
    remaps = proxies = private_loopback = True

    def __init__(self) -> None:
        self.keeper: Keeper
        self._templates: dict[object, Template] = {}
        self.idle_pids: list[Kept] = []

    async def start(self, spawner: Spawner) -> None:
        if not seccomp.available():
            raise OSError("there is no seccomp to keep a job out of cgroup namespaces")
        await spawner.ask("isolate")
        self.keeper = Keeper(spawner)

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
        assert outer is None or isinstance(outer, _Confinement)
        return _Confinement(self, policy, outer)

    def tidy(self) -> None:
        self.keeper.release(*self.idle_pids, *(template.mounts for template in self._templates.values()))
        self.idle_pids, self._templates = [], {}

    def pids(self) -> Kept:
        if self.idle_pids:
            return self.idle_pids.pop()
        covered = [
            name for name in _ROOT_WRITES_IN_PROC if os.getuid() == 0 and os.path.exists(f"/proc/{name}")
        ]
        return self.keeper.new("pids", *covered)

    def template(self, policy: Policy) -> Template:
        """The caller releases its `mounts`."""
        shared = policy.shared()
        if policy.spec.views:  # its overlays must go when the job does
            return self._new_template(policy, shared)
        name = (
            shared,
            _tmp_layer(policy.spec),
            policy.network.unix_sockets is True,
            policy.spec.capabilities.filesystem.workdir_exec,
        )
        template = self._templates.get(name)
        if not template or time.monotonic() - template.made > _TEMPLATE_SECS:
            fresh = self._new_template(policy, shared)
            stale = [name] if template else list(self._templates)[: 1 - _MOST_TEMPLATES]
            self.keeper.release(*(self._templates.pop(old).mounts for old in stale))
            template = self._templates[name] = fresh
        template.mounts.again()
        return template

    def new_mounts(
        self, spec: SandboxSpec, base: Kept | None, needs: list[Kept], planned: list[Mount]
    ) -> Kept:
        mounts = [tuple(self._sourced(spec, mount, needs)) for mount in planned]
        return self.keeper.new("mounts", base and base.key, [kept.key for kept in needs], mounts, needs=needs)

    @cached_property
    def abstract_sockets_closed(self) -> FileIO:
        return FileIO(landlock_rules.ruleset([], abstract_sockets=False, handled=0))

    def _new_template(self, policy: Policy, shared: SharedRules) -> Template:
        tree = file_tree.shared_tree(policy, shared)
        skeleton = self.keeper.new("folder", *tree.skeleton)
        planned = [
            mount._replace(arguments=(f"{skeleton.staged}/{mount.arguments[0]}",))
            if mount.kind == "skeleton"
            else mount
            for mount in tree.mounts
        ]
        return Template(
            self.new_mounts(policy.spec, None, [skeleton], planned), skeleton, tree, time.monotonic()
        )

    def _sourced(self, spec: SandboxSpec, mount: Mount, needs: list[Kept]) -> Mount:
        """With the place in the fork server's tree that its files come from."""
        if mount.kind in ("tmp", "bare tmp"):
            upper = tmp_layer_files(_tmp_layer(spec), mount.at)
            with suppress(FileExistsError):
                upper.mkdir(parents=True)
                upper.chmod(0o1777)
            source = self._overlay(mount.at, upper, needs) if mount.kind == "tmp" else str(upper)
            return mount._replace(kind="bind", arguments=(source,))
        if mount.kind != "bind" or mount.arguments != (mount.at,):
            return mount
        for view in reversed(spec.views):
            if inside(mount.at, str(view.at)):
                source = os.path.realpath(view.source.parent) + f"/{view.source.name}"
                top = self._overlay(source, view.upper, needs) if view.upper else source
                return mount._replace(arguments=(top + mount.at[len(str(view.at)) :],))
        return mount

    def _overlay(self, lower: str, upper: Path, needs: list[Kept]) -> str:
        """One upper folder must have one overlay, however many jobs see it."""
        needs.append(
            self.keeper.shared(upper, lambda: self.keeper.new("overlay", lower, str(upper), f"{upper}.work"))
        )
        return needs[-1].staged


def _tmp_layer(spec: SandboxSpec) -> Path:
    return spec.tmp_layer or spec.home.with_name("tmp-layer")


class _Confinement(Confinement):
    tmp = TMPDIR

    def __init__(self, backend: Namespaces, policy: Policy, outer: "_Confinement | None") -> None:
        self._backend, self._keeper, self._policy, self._outer = backend, backend.keeper, policy, outer
        template = backend.template(policy)
        self._pids: Kept = outer._pids if outer else backend.pids()
        self._ipc: Kept = outer._ipc.again() if outer else self._keeper.new("ipc")
        self._overlaid_home: str | None = outer._overlaid_home if outer else template.tree.home
        self.home: str = outer.home if outer else self._overlaid_home or furnish_home(policy)
        planned = [
            Mount("/proc", "bind", (self._pids.staged,), NO_DEVICES | NO_EXEC),
            Mount("/dev/pts", "new", ("devpts", "ptmxmode=666", "mode=620")),
            *self._home_mounts(template),
            *file_tree.own_mounts(policy, template.tree, with_home=not self._overlaid_home),
        ]
        if outer:  # it has the job's ptys, shared memory and home, not new ones
            planned = [
                mount._replace(kind="borrow", arguments=(outer._mounts.key, mount.at))
                if mount.kind in ("new", "overlay")
                else mount
                for mount in planned
            ]
        self._mounts: Kept = backend.new_mounts(
            policy.spec, template.mounts, [template.mounts, self._pids.again()], planned
        )
        self._network: Kept | None = self._own_network()
        self._root: int | None = None

    def _home_mounts(self, template: Template) -> list[Mount]:
        home, tree, upper = self._overlaid_home, template.tree, str(self._policy.spec.home)
        if not (home and tree.home):
            return []
        flags = flags_for(self._policy.access(upper))
        mounts = [
            Mount(
                home,
                "overlay",
                (f"{template.skeleton.staged}/home", upper, f"{upper}.work"),
                flags,
                tree.lifted,
            )
        ]
        for name in tree.user_installs:
            layers = (f"{home}/{name}", f"{upper}/{name}", f"{upper}.work-{os.path.basename(name)}")
            mounts.append(Mount(layers[0], "overlay", layers, flags))
        return mounts

    def _own_network(self) -> Kept | None:
        network, key, outer = self._policy.network, self._policy.spec.loopback, self._outer
        # With other hosts, it must not come within reach of the job's proxy.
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
            rulesets.append(os.dup(self._backend.abstract_sockets_closed.fileno()))
        # The first process would keep these limits for later jobs, and must itself be able to live with them.
        limits = dict(launch.rlimits)
        harmless = limits.keys() == _LASTING_RLIMITS and limits[resource.RLIMIT_NOFILE][0] >= _FILES_TO_SPAWN
        forks = launch.terminal or sockets is False or self._outer or not harmless
        return launch._replace(
            exits=() if forks else launch.exits,
            namespaces=tuple(
                kept.key for kept in (self._pids, self._ipc, self._network, self._mounts) if kept
            ),
            seccomp=seccomp.for_sockets(
                "internet" if self._network else "all", unix=bool(sockets) or abi() >= UNIX_ABI
            ),
            rulesets=tuple(rulesets),
        )

    async def _own_sockets_alone(self) -> int:
        """Landlock closes sockets that the host makes later too, at the price of nested mounts."""
        root, policy = f"/proc/self/fd/{await self.root()}", self._policy
        own = [path for path, access in policy.own.items() if access & CHANGE]
        rules = {f"{root}/.": REFER} | {f"{root}{path}": CONNECT for path in (TMPDIR, "/dev/shm", *own)}
        return landlock_rules.ruleset(
            [PathRules(rules)], abstract_sockets=bool(self._network), handled=CONNECT | REFER
        )

    async def root(self) -> int:
        if self._root is None:
            descriptor = await self._keeper.lend("root", self._mounts)
            if self._root is None:
                self._root = descriptor
            else:
                os.close(descriptor)
        return self._root

    async def proxy_listener(self) -> socket.socket | None:
        listener = await self.private_socket(socket.AF_INET) if self._policy.network.allow else None
        if listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen(socket.SOMAXCONN)
        return listener

    async def private_socket(self, family: int) -> socket.socket | None:
        return (
            socket.socket(fileno=await self._keeper.lend("socket", self._network, family))
            if self._network
            else None
        )

    async def open_terminal(self) -> tuple[int, int]:
        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        ours = os.open("dev/pts/ptmx", flags, dir_fd=await self.root())
        fcntl.ioctl(ours, _TIOCSPTLCK, bytes(4))
        return ours, fcntl.ioctl(ours, _TIOCGPTPEER, flags)

    async def process_mark(self) -> str:
        with FileIO(await self._keeper.lend("namespace", self._pids)) as namespace:
            return f"pid:[{os.fstat(namespace.fileno()).st_ino}]"

    def wrote_tmp(self) -> bool:
        layer = _tmp_layer(self._policy.spec)
        return any(entries_of(str(tmp_layer_files(layer, path))) for path in TMP_FOLDERS)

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
