"""A job's processes as a whole: their cgroup scope, and their end."""

import math
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio

from mur_mcp.config.capabilities import SHELLS, Resources
from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError
from mur_mcp.process.process import Exit, Process, Streams
from mur_mcp.process.spawner import Launch, Spawner
from mur_mcp.sandbox.cgroups.scopes import Counts, Scope

_KILL_SECS = 5
_LONGEST_PAUSE = 0.02
_WATCH_SECS = 0.25
_SWEEPS = 5
_ROOM_TO_SPAWN = 8


@dataclass
class _Command:
    is_shell: bool
    resources: Resources
    before: Counts
    # Counters belong to the scope, so they say nothing about one of several commands.
    alone: bool
    # The limit for which we killed it, where the kernel keeps none.
    breached: str | None = None


class ProcessTree:
    """Starts a job's commands, and sees to it that nothing they started is left."""

    def __init__(self, spawner: Spawner, scope: Scope | None, grace: float) -> None:
        self.spawner, self.scope, self._grace = spawner, scope, grace
        # Tells the job's processes from others where there is no scope.
        self.mark: str | None = None
        self.killed_leftovers = 0
        self.cpu_seconds: float | None = None
        self.peak_memory_bytes: int | None = None
        self._closed = self._saw_kill = False
        self._latest_kill = math.inf
        self._processes: list[Process] = []
        self._started = 0
        self._leaders: set[int] = set()
        self._latest: _Command | None = None

    def start(self, launch: Launch, name: str, resources: Resources, streams: Streams) -> Process:
        self._forget_ended()
        running = any(process.running for process in self._processes)
        before = self.scope.counts() if self.scope and self._latest else Counts()
        if self._latest and running:
            self._latest.alone = False
        self._latest = command = _Command(name in SHELLS, resources, before, not running)
        child = self.spawner.spawn(launch, streams.theirs)
        process = Process(self.spawner, child, streams, partial(self._judge, command), self._stop)
        self._processes.append(process)
        self._started += 1
        return process

    @property
    def exits(self) -> list[str]:
        """For a first process, which needs room in the scope for itself and the command."""
        if not self.scope:
            return []
        taken = self.scope.task_count() if self._started else 0
        return self.scope.exits if self.scope.resources.cgroup_pids_max - taken >= _ROOM_TO_SPAWN else []

    def members(self) -> list[int]:
        if self.scope:
            return self.scope.members() if self._started else []
        self._leaders.update(process.child.pid for process in self._processes if process.child.pid)
        return _strays(self._leaders, self.mark) if self._started else []

    def require_open(self) -> None:
        if self._closed:
            raise MurError("E-RUN-013", "the job's folders are too large, so it may start no more processes")

    def close_to_processes(self) -> None:
        self._closed = True
        if self.scope:
            self.scope.refuse_forks()

    def hurry(self, deadline: float) -> None:
        """No grace lasts past this time on the loop's clock."""
        self._latest_kill = deadline

    async def watch(self, resources: Resources) -> None:
        """Best effort, for a system with no cgroups: kills the tree once it is seen to be past a bound."""
        from mur_mcp.process.inspection import memory_of

        while True:
            await anyio.sleep(_WATCH_SECS)
            pids = await self._find(self.members)
            memory = memory_of(pids)
            self.peak_memory_bytes = max(memory, self.peak_memory_bytes or 0)
            if self._latest and (
                memory > resources.cgroup_memory_bytes or len(pids) > resources.cgroup_pids_max
            ):
                too_many = len(pids) > resources.cgroup_pids_max
                self._latest.breached = "cgroup_pids_max" if too_many else "cgroup_memory_bytes"
                await self._sweep(self.members)

    async def clear(self) -> bool:
        """Stops whatever is left. True if its pid namespace is fit for another job."""
        with anyio.CancelScope(shield=True):
            unfinished = [process for process in self._processes if process.running]
            left = await self._find(self.members)
            if left or unfinished:
                self.killed_leftovers += max(0, len(left) - len(unfinished))
                await self._end(self.members, unfinished)
            for process in self._processes:
                process.streams.close()
                self._count(process)
            if not self.scope:
                self.spawner.tell("forget", list(self._leaders))
                return False
            cpu, self.peak_memory_bytes = self.scope.usage() if self._started else (None, None)
            self.cpu_seconds = self.cpu_seconds if cpu is None else cpu
            # Whatever killed a process of the job may have caught the namespace's first process in passing.
            return await self.scope.release() and not self._saw_kill
        raise AssertionError("the scope is shielded")

    async def _stop(self, process: Process) -> None:
        """A job's only command takes the whole tree along; one of several, its session and descendants."""
        await self._end(lambda: self.members() if self._started == 1 else self._family(process), [process])

    def _family(self, process: Process) -> list[int]:
        # In a scope the fork server signals its group, and the rest goes with the job.
        return _strays([process.child.pid], None) if process.child.pid else []

    async def _end(self, members: Callable[[], list[int]], commands: list[Process]) -> None:
        """SIGTERM, the grace, then SIGKILL."""
        told = await self._find(members)
        # A stopped process would not run its handler.
        for number in (signal.SIGTERM, signal.SIGCONT):
            _signal(told, number)
            for command in () if told else commands:
                command.signal(number)
        deadline, pause = anyio.current_time() + self._grace, 0.001
        while anyio.current_time() < min(deadline, self._latest_kill):
            await anyio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
            if not any(command.running for command in commands) and not await self._find(members):
                return
        # With no cgroup, descendants can be found only while their parent lives.
        await self._sweep(members)
        with anyio.move_on_after(_KILL_SECS):
            for command in commands:
                command.kill()
                await command.child.ended.wait()

    async def _sweep(self, members: Callable[[], list[int]]) -> None:
        for _ in range(_SWEEPS):
            if not (pids := await self._find(members)):
                return
            self._saw_kill = True
            _signal(pids, signal.SIGKILL)
            await anyio.sleep(0.002)

    async def _find(self, members: Callable[[], list[int]]) -> list[int]:
        return members() if self.scope or not self._started else await anyio.to_thread.run_sync(members)

    def _forget_ended(self) -> None:
        for process in list(self._processes):
            if not process.running and all(output.closed for output in process.streams.outputs):
                self._processes.remove(process)
                process.streams.close()
                self._count(process)

    def _count(self, process: Process) -> None:
        self.cpu_seconds = (self.cpu_seconds or 0) + process.child.cpu_seconds
        self._saw_kill |= process.child.status == -signal.SIGKILL
        self._leaders.update(filter(None, [process.child.pid]))

    def _judge(self, command: _Command, status: int) -> Exit:
        code = 128 - status if status < 0 else status
        if command.breached:
            return by_watching(code, command.breached, command.resources)
        signalled = status < 0 or command.is_shell
        named = by_signal(code, code - 128, command.resources) if signalled else None
        if not named and self.scope and command.alone:
            named = by_counters(code, self.scope, command.before, self.scope.counts())
        return named or Exit(code)


def _strays(leaders: Iterable[int], mark: str | None) -> list[int]:
    from mur_mcp.process import inspection  # loads psutil

    return inspection.find(set(leaders), mark)


def _signal(pids: Iterable[int], number: int) -> None:
    for pid in filter(None, pids):
        with suppress(OSError):
            os.kill(pid, number)


def _named(code: int, field: str, happened: str, remedy: str) -> Exit:
    line = f"resource_limit: {field} — {happened}. {remedy}, or raise capabilities.resources.{field}."
    return Exit(code, field, line)


def by_signal(code: int, number: int, resources: Resources) -> Exit | None:
    if number == signal.SIGXFSZ:
        size = format_size(resources.max_file_size_bytes)
        return _named(code, "max_file_size_bytes", f"a file grew past {size}", "Write smaller files")
    if number == signal.SIGXCPU and resources.cpu_seconds:
        return _named(
            code, "cpu_seconds", f"a process used its {resources.cpu_seconds}s of CPU time", "Do less work"
        )
    return None


def by_counters(code: int, scope: Scope, before: Counts, after: Counts) -> Exit | None:
    resources = scope.resources
    if after.oom_kills > before.oom_kills:
        if scope.tree.reached_own_memory_limit(scope):
            happened = (
                "the kernel killed a process when the job reached "
                f"{format_size(resources.cgroup_memory_bytes)}"
            )
            return _named(code, "cgroup_memory_bytes", happened, "Use less memory")
        line = (
            "The kernel killed a process for lack of memory, below this job's own limit. All jobs share "
            f"{format_size(scope.tree.ceiling)}: run fewer at once, or raise host.memory_ceiling_bytes."
        )
        return Exit(code, None, line)
    if after.refused_forks > before.refused_forks:
        happened = f"the kernel refused a process or thread beyond {resources.cgroup_pids_max}"
        return _named(code, "cgroup_pids_max", happened, "Start fewer at once")
    return None


def by_watching(code: int, field: str, resources: Resources) -> Exit:
    """Where there is no cgroup, the evidence is our own measurement."""
    if field == "cgroup_pids_max":
        happened = f"the job was killed when it had more than {resources.cgroup_pids_max} processes"
        return _named(code, field, happened, "Start fewer at once")
    happened = f"the job was killed when it held more than {format_size(resources.cgroup_memory_bytes)}"
    return _named(code, field, happened, "Use less memory")
