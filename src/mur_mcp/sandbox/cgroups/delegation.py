"""Finding a cgroup that we may divide, and starting the fork server in it."""

import glob
import itertools
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio

from mur_mcp.errors import MurError
from mur_mcp.process import kernel
from mur_mcp.process.helper.fork_server import remove_cgroups
from mur_mcp.process.kernel import cgroups_of, process_identity
from mur_mcp.process.spawner import Spawner
from mur_mcp.sandbox.cgroups import systemd
from mur_mcp.sandbox.cgroups.scopes import Tree, TreeV1, TreeV2, destroy, enable_controllers

_V1_NAMES = {"pids": "pids", "memory": "memory", "cpu": "cpu", "io": "blkio", "cpuacct": "cpuacct"}
_OURS = re.compile(r"mur-mcp-([0-9]+)-([0-9]+)-([0-9a-f.]+)-[0-9]+(\.scope)?")
_SERVER_LEAF = "mur-mcp-server"
_EXIT_SECS = 0.1
_generations = itertools.count()


@dataclass
class Launcher:
    """A fork server and the cgroup tree that it clears when we die."""

    spawner: Spawner
    tree: Tree | None
    # Why there is no tree.
    problems: list[str]

    async def close(self) -> None:
        """Gives the fork server a moment to clear up. It finishes alone if that is not enough."""
        self.spawner.close()
        with anyio.move_on_after(_EXIT_SECS, shield=True):
            while self.spawner.process.poll() is None:
                await anyio.sleep(0.002)
        if self.spawner.process.stderr:
            self.spawner.process.stderr.close()


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _name() -> str:
    """Names its owner, so that a later server can tell when that is dead."""
    return f"mur-mcp-{_pid_namespace()}-{os.getpid()}-{process_identity(os.getpid())}-{next(_generations)}"


def _unified(pid: int) -> tuple[str, list[str]]:
    folder = cgroups_of(pid).get("", "").removesuffix(f"/{_SERVER_LEAF}")
    offered = kernel.read(f"{folder}/cgroup.controllers").split() if folder else []
    if not {"memory", "pids"} <= set(offered):
        raise OSError("cgroup v2 offers no memory and pids controllers here")
    return folder, [name for name in _V1_NAMES if name in offered]


def _divide(folder: str, controllers: list[str], occupant: int) -> dict[str, str]:
    """v2 lets a cgroup have children with controllers only once it has no process of its own."""
    if not set(controllers) <= set(kernel.read(f"{folder}/cgroup.subtree_control").split()):
        if not os.access(f"{folder}/cgroup.subtree_control", os.W_OK):
            raise OSError(f"{folder} is not delegated to this user")
        if not set(kernel.read(f"{folder}/cgroup.procs").split()) <= {str(occupant)}:
            raise OSError(f"{folder} also holds other programs, so it cannot be divided")
        os.makedirs(f"{folder}/{_SERVER_LEAF}", exist_ok=True)
        kernel.write(f"{folder}/{_SERVER_LEAF}/cgroup.procs", occupant)
        enable_controllers(folder, controllers)
    return dict.fromkeys(controllers, folder)


async def _plain() -> Spawner:
    """Its failure is no OSError, which would read as a lack of cgroups."""
    try:
        spawner = Spawner()
        await spawner.ready()
    except OSError as error:
        raise MurError("E-RUN-014", f"the fork server did not start: {error}", "try again") from None
    return spawner


async def _from_systemd(name: str) -> tuple[Spawner, Tree]:
    if "memory" in cgroups_of(os.getpid()):
        raise OSError("systemd delegates only cgroup v2")
    spawner, route = await systemd.start_in_scope(name)
    try:
        pid = spawner.process.pid
        return spawner, TreeV2(_divide(*_unified(pid), pid), "jobs", route)
    except OSError:
        spawner.close()
        raise


async def _inherited_v2(name: str) -> tuple[Spawner, Tree]:
    tree = TreeV2(_divide(*_unified(os.getpid()), os.getpid()), name, "inherited")
    return await _plain(), tree


async def _inherited_v1(name: str) -> tuple[Spawner, Tree]:
    own = cgroups_of(os.getpid())
    parents = {
        ours: own[theirs] for ours, theirs in _V1_NAMES.items() if os.access(own.get(theirs, ""), os.W_OK)
    }
    if not {"memory", "pids"} <= set(parents):
        raise OSError("no writable cgroup v1 memory and pids controllers")
    return await _plain(), TreeV1(parents, name, "inherited")


_ROUTES: tuple[Callable[[str], Awaitable[tuple[Spawner, Tree]]], ...] = (
    _from_systemd,
    _inherited_v2,
    _inherited_v1,
)


async def start_launcher(ceiling: int) -> Launcher:
    problems = [] if kernel.LINUX else ["this system has no cgroups"]
    for route in _ROUTES if kernel.LINUX else ():
        try:
            spawner, tree = await route(_name())
        except OSError as error:
            problems.append(str(error))
            continue
        spawner.tell("own", tree.roots)
        try:
            tree.create(ceiling)
            return Launcher(spawner, tree, [])
        except OSError as error:
            problems.append(str(error))
            spawner.close()
            remove_cgroups(tree.roots)
    return Launcher(await _plain(), None, problems)


async def sweep_dead_servers() -> None:
    """Clears what a server left if its fork server was killed along with it."""
    if not kernel.LINUX:
        return
    dead = []
    with suppress(OSError):
        uid = os.getuid()
        places = {
            *cgroups_of(os.getpid()).values(),
            f"/sys/fs/cgroup/user.slice/user-{uid}.slice/user@{uid}.service/app.slice",
        }
        for folder in (found for place in places for found in glob.glob(f"{glob.escape(place)}/mur-mcp-*")):
            owner = _OURS.fullmatch(os.path.basename(folder))
            ours = (
                owner and int(owner[1]) == _pid_namespace() and os.access(f"{folder}/cgroup.procs", os.W_OK)
            )
            if owner and ours and process_identity(int(owner[2])) != owner[3]:
                dead.append(folder)
    await destroy(dead)
