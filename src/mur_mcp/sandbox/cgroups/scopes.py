"""One cgroup scope for each job, beneath one for the server, on v2 or v1."""

import errno
import itertools
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import anyio

from mur_mcp.config.capabilities import Resources
from mur_mcp.errors import MurError
from mur_mcp.process import kernel
from mur_mcp.process.helper.fork_server import remove_cgroups

_CPU_PERIOD = 100_000
_MOST_PIDS = 4_194_304
_EMPTYING_SECS = 10


class Counts(NamedTuple):
    """How often the kernel has enforced a scope's limits."""

    oom_kills: int = 0
    refused_forks: int = 0


@dataclass
class JobCgroup:
    """One job's cgroup."""

    tree: "Tree"
    resources: Resources
    # By controller; on v2 they are all one folder.
    folders: dict[str, str]
    # Why the disk is not throttled, if it is not.
    io_problem: str | None = None

    @property
    def joins(self) -> list[str]:
        return [f"{folder}/{self.tree.join_file}" for folder in dict.fromkeys(self.folders.values())]

    def counts(self) -> Counts:
        memory = kernel.counters(f"{self.folders['memory']}/{self.tree.oom_file}")
        return Counts(
            memory.get("oom_kill", 0), kernel.counters(f"{self.folders['pids']}/pids.events")["max"]
        )

    def members(self) -> list[int]:
        try:
            return [int(pid) for pid in kernel.read(f"{self.folders['pids']}/cgroup.procs").split()]
        except OSError:
            return []

    def usage(self) -> tuple[float | None, int | None]:
        """CPU seconds and peak memory, where the kernel counts them."""
        cpu = peak = None
        with suppress(OSError, KeyError):
            cpu = self.tree.cpu_seconds(self)
        with suppress(OSError):
            peak = int(kernel.read(f"{self.folders['memory']}/{self.tree.peak_file}"))
        return cpu, peak

    def refuse_forks(self) -> None:
        with suppress(OSError):
            kernel.write(f"{self.folders['pids']}/pids.max", 0)

    async def remove(self) -> bool:
        """Kills whatever is left, and returns once it is gone. True if nothing was."""
        for folder in (folders := set(self.folders.values())):
            with suppress(OSError):
                os.rmdir(folder)
        if busy := list(filter(os.path.exists, folders)):
            await destroy(busy)
        return not busy


Scope = JobCgroup


async def destroy(folders: list[str]) -> None:
    with anyio.move_on_after(_EMPTYING_SECS, shield=True):
        pause = 0.001
        while not remove_cgroups(folders):
            await anyio.sleep(pause := min(pause * 1.5, 0.1))


class Tree(ABC):
    """The server's own cgroup, which holds all its jobs under one memory ceiling."""

    version: int
    join_file: str
    oom_file: str
    memory_file: str
    swap_file: str
    peak_file: str

    def __init__(self, parents: dict[str, str], name: str, route: str) -> None:
        self.route = route
        self.folders = {controller: f"{parent}/{name}" for controller, parent in parents.items()}
        self.roots = list(dict.fromkeys(self.folders.values()))
        self.ceiling = 0
        self.limits_swap = False
        self._disks: dict[int, str] = {}
        self._numbers = itertools.count()

    def create(self, ceiling: int) -> None:
        for root in self.roots:
            os.mkdir(root)
        memory = self.folders["memory"]
        self.limits_swap = os.path.exists(f"{memory}/{self.swap_file}")
        self.ceiling = ceiling
        self._prepare()
        self._limit_memory(memory, self.ceiling)

    def scope(self, resources: Resources, work: Path) -> JobCgroup:
        name, percent = f"job-{next(self._numbers)}", resources.cgroup_cpu_percent
        folders = {kind: f"{top}/{name}" for kind, top in self.folders.items() if kind != "cpu" or percent}
        scope = JobCgroup(self, resources, folders)
        try:
            for folder in set(folders.values()):
                os.mkdir(folder)
            self._limit_memory(folders["memory"], resources.cgroup_memory_bytes)
            kernel.write(f"{folders['pids']}/pids.max", min(resources.cgroup_pids_max, _MOST_PIDS))
            if percent and "cpu" not in folders:
                raise OSError("cgroup_cpu_percent needs the cpu controller, which is not delegated")
            if percent:
                self._limit_cpu(
                    folders["cpu"], min(percent, 100 * (os.cpu_count() or 1)) * _CPU_PERIOD // 100
                )
        except OSError as error:
            remove_cgroups(list(folders.values()))
            raise MurError("E-RUN-012", f"the job's cgroup limits could not be set: {error}") from None
        try:
            if "io" not in folders:
                raise OSError("the io controller is not delegated to this user")
            self._limit_io(folders["io"], self._disk_beneath(work), resources.cgroup_io_bytes_per_sec)
        except OSError as error:
            scope.io_problem = str(error)
        return scope

    def _disk_beneath(self, folder: Path) -> str:
        while not folder.exists():
            folder = folder.parent
        if (device := folder.stat().st_dev) not in self._disks:
            self._disks[device] = kernel.whole_disk(folder)
        return self._disks[device]

    def set_ceiling(self, size: int) -> bool:
        """False, with nothing changed, if the jobs hold more than that and cannot give it back."""
        memory = self.folders["memory"]
        try:
            # v1 refuses such a limit itself, where v2 would kill a job to meet it.
            lowers = self.version == 2 and size < self.ceiling
            if lowers and kernel.counters(f"{memory}/memory.stat")["anon"] > size:
                return False
            # v1 wants its bound on memory and swap together to stay the larger.
            if self.version == 1 and self.limits_swap and size > self.ceiling:
                kernel.write(f"{memory}/{self.swap_file}", size)
            self._limit_memory(memory, size)
        except OSError as error:
            # A tree that went with its fork server holds nothing. The next is given the ceiling anew.
            return error.errno in (errno.ENOENT, errno.ENODEV)
        self.ceiling = size
        return True

    def _limit_memory(self, folder: str, size: int) -> None:
        kernel.write(f"{folder}/{self.memory_file}", size)
        if self.limits_swap:
            # v1 bounds memory and swap together.
            kernel.write(f"{folder}/{self.swap_file}", size if self.version == 1 else 0)

    @abstractmethod
    def reached_own_memory_limit(self, scope: JobCgroup) -> bool:
        """An OOM kill is counted in the victim's scope even when the limit was one further up."""

    @abstractmethod
    def cpu_seconds(self, scope: JobCgroup) -> float: ...

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _limit_cpu(self, folder: str, quota: int) -> None: ...

    @abstractmethod
    def _limit_io(self, folder: str, disk: str, rate: int) -> None: ...


def enable_controllers(folder: str, controllers: list[str]) -> None:
    kernel.write(f"{folder}/cgroup.subtree_control", " ".join(f"+{name}" for name in controllers))


class TreeV2(Tree):
    """The unified hierarchy."""

    peak_file = "memory.peak"
    version, join_file, oom_file = 2, "cgroup.procs", "memory.events"
    memory_file, swap_file = "memory.max", "memory.swap.max"

    def reached_own_memory_limit(self, scope: JobCgroup) -> bool:
        return kernel.counters(f"{scope.folders['memory']}/memory.events")["oom"] > 0

    def cpu_seconds(self, scope: JobCgroup) -> float:
        return kernel.counters(f"{scope.folders['memory']}/cpu.stat")["usage_usec"] / 1e6

    def _prepare(self) -> None:
        enable_controllers(self.roots[0], list(self.folders))

    def _limit_cpu(self, folder: str, quota: int) -> None:
        kernel.write(f"{folder}/cpu.max", f"{quota} {_CPU_PERIOD}")

    def _limit_io(self, folder: str, disk: str, rate: int) -> None:
        kernel.write(f"{folder}/io.max", f"{disk} rbps={rate} wbps={rate}")


class TreeV1(Tree):
    """One hierarchy for each controller."""

    peak_file = "memory.max_usage_in_bytes"
    # `tasks` moves one thread, which is all that a new child has, without the lock that cgroup.procs takes.
    version, join_file, oom_file = 1, "tasks", "memory.oom_control"
    memory_file, swap_file = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"

    def reached_own_memory_limit(self, scope: JobCgroup) -> bool:
        peak = int(kernel.read(f"{scope.folders['memory']}/memory.max_usage_in_bytes"))
        # A charge that fails can be as large as a huge page.
        return peak >= scope.resources.cgroup_memory_bytes - (2 << 20)

    def cpu_seconds(self, scope: JobCgroup) -> float:
        return int(kernel.read(f"{scope.folders['cpuacct']}/cpuacct.usage")) / 1e9

    def _prepare(self) -> None:
        # Inherited; with the killer disabled a hog would hang at its limit instead of dying.
        if kernel.counters(control := f"{self.folders['memory']}/{self.oom_file}")["oom_kill_disable"]:
            kernel.write(control, 0)

    def _limit_cpu(self, folder: str, quota: int) -> None:
        kernel.write(f"{folder}/cpu.cfs_quota_us", quota)

    def _limit_io(self, folder: str, disk: str, rate: int) -> None:
        for direction in ("read", "write"):
            kernel.write(f"{folder}/blkio.throttle.{direction}_bps_device", f"{disk} {rate}")
