"""A job's processes as a whole: their start, the limits that they meet, and their end."""

import math
import os
import shutil
import signal
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anyio

from mur_mcp.config.capabilities import SHELLS, Resources
from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError, quoted
from mur_mcp.process import inspection, kernel
from mur_mcp.process.helper.fork_server import signal_together
from mur_mcp.process.process import Exit, Process, Streams, Wiring
from mur_mcp.process.spawner import Launch
from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.cgroups.delegation import Launcher
from mur_mcp.sandbox.cgroups.scopes import Counts

_KILL_SECS = 5
_LONGEST_PAUSE = 0.02
_WATCH_SECS = 0.25
_SWEEPS = 5
_REMEDIES = {
    "max_file_size_bytes": "Write smaller files",
    "cpu_seconds": "Do less work",
    "cgroup_memory_bytes": "Use less memory",
    "cgroup_pids_max": "Start fewer at once",
}


@dataclass
class _Evidence:
    """What is known of one command, for naming the limit that it met."""

    is_shell: bool
    substitutes: bool
    resources: Resources
    before: Counts
    # Counters belong to the scope, so they say nothing about one of several commands.
    alone: bool
    # The limit for which we killed it, where the kernel keeps none, and what we saw.
    breach: tuple[str, str] | None = None
    concluded: bool = False


class ProcessTree:
    """Starts a job's commands, and sees to it that nothing they started is left.

    It owns the job's cgroup scope. Where there is none, it finds the job's processes by looking at them all.
    """

    def __init__(self, launcher: Launcher, resources: Resources, work: Path, grace: float) -> None:
        self._spawner, self._grace = launcher.spawner, grace
        self.scope = launcher.tree.scope(resources, work) if launcher.tree else None
        self.killed_leftovers = 0
        self.cpu_seconds: float | None = None
        self.peak_memory_bytes: int | None = None
        self._closed = self._lost_one = False
        self._latest_kill = math.inf
        self._processes: dict[Process, _Evidence] = {}
        self._given_up_on: set[int] = set()
        self._started = 0
        self._latest: _Evidence | None = None
        # These tell the job's processes from others where there is no scope.
        self._leaders: set[int] = set()
        self._mark: str | None = None

    async def start(
        self,
        argv: Sequence[str],
        confinement: Confinement,
        env: dict[str, str],
        folder: Path,
        resources: Resources,
        wiring: Wiring,
    ) -> Process:
        if any("\0" in word for word in argv):
            raise MurError("E-ARG-001", "the command holds a NUL character", "remove it")
        if not (program := shutil.which(argv[0], path=env.get("PATH"))):
            raise MurError("E-RUN-006", f"the program {quoted(argv[0])} was not found")
        if self.scope:
            joins, limits = self.scope.joins, kernel.rlimits(resources, scoped=True)
        else:
            self._mark = self._mark or await confinement.process_mark()
            joins, limits = (
                [],
                await anyio.to_thread.run_sync(partial(kernel.rlimits, resources, scoped=False)),
            )
        if self._closed:
            raise MurError("E-RUN-013", "the job's folders are too large, so it may start no more processes")
        if wiring.terminal:  # there, someone can close an editor
            env = {name: value for name, value in env.items() if name not in ("EDITOR", "VISUAL")}
            env["TERM"] = "xterm-256color"
        launch = Launch(
            os.path.abspath(program), list(argv), env, str(folder), joins, limits, wiring.terminal
        )
        terminal = await confinement.open_terminal() if wiring.terminal else None
        launch, streams = await confinement.wrap(launch), Streams(wiring, terminal)
        evidence = self._new_evidence(argv, resources)
        process = Process(self._spawner, self._spawner.spawn(launch, streams.theirs), streams, self)
        if handler := launch.on_call:
            from mur_mcp.process.traps import supervise

            process.child.on_listener = partial(supervise, handler=handler, members=self.members)
        self._processes[process] = evidence
        return process

    async def find_members(self) -> list[int]:
        return await self._find(self.members)

    async def conclude(self, process: Process) -> Exit:
        """Writers that the command started, as in `tee >(gzip >log.gz)`, get the grace to finish."""
        evidence = self._processes[process]
        ended = self._judge(evidence, process.child.status)
        deadline, pause = anyio.current_time() + self._grace, 0.001
        while writers := await self._writers(evidence):
            if anyio.current_time() >= min(deadline, self._latest_kill):
                self._given_up_on |= writers
                line = (
                    f"A process was still at work on the command's output {self._grace:g}s after its end, so "
                    "what it writes may be incomplete. Raise runs.stop_grace to give it longer."
                )
                ended = replace(ended, limit_line=ended.limit_line or line)
                break
            await anyio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
        evidence.concluded = True
        return ended

    async def _writers(self, evidence: _Evidence) -> set[int]:
        if not (pids := set(await self.find_members()) - self._given_up_on):
            return pids
        if not kernel.LINUX:  # it cannot be told who reads which pipe
            return pids if evidence.substitutes else set()
        return inspection.draining(pids, {process.streams.input_inode for process in self._processes})

    def members(self) -> list[int]:
        if self.scope:
            return self.scope.members()
        self._leaders.update(process.child.pid for process in list(self._processes) if process.child.pid)
        return inspection.strays(set(self._leaders), self._mark) if self._started else []

    def close_to_processes(self) -> None:
        self._closed = True
        if self.scope:
            self.scope.refuse_forks()

    def hurry(self, deadline: float) -> None:
        """No grace lasts past this time on the loop's clock."""
        self._latest_kill = deadline

    async def watch(self, resources: Resources) -> None:
        """Best effort, for a system with no cgroups: kills the tree once it is seen to be past a bound."""
        most_pids, most_memory = resources.cgroup_pids_max, resources.cgroup_memory_bytes
        while True:
            await anyio.sleep(_WATCH_SECS)
            pids = await self.find_members()
            memory = inspection.memory_of(pids)
            self.peak_memory_bytes = max(memory, self.peak_memory_bytes or 0)
            if self._latest and (memory > most_memory or len(pids) > most_pids):
                self._latest.breach = (
                    ("cgroup_pids_max", f"had more than {most_pids} processes")
                    if len(pids) > most_pids
                    else ("cgroup_memory_bytes", f"held more than {format_size(most_memory)}")
                )
                await self._sweep(self.members)

    async def clear(self) -> bool:
        """Stops whatever is left. True if its pid namespace is fit for another job."""
        with anyio.CancelScope(shield=True):
            unfinished = [process for process in self._processes if process.running]
            left = await self.find_members()
            if left or unfinished:
                self.killed_leftovers += max(0, len(left) - len(unfinished))
                await self._end(self.members, unfinished)
        for process in self._processes:
            self._retire(process)
        if not self.scope:
            self._spawner.tell("forget", list(self._leaders))
            return False
        if self._started:
            cpu, self.peak_memory_bytes = self.scope.usage()
            self.cpu_seconds = self.cpu_seconds if cpu is None else cpu
        return await self.scope.remove() and not self._lost_one

    async def stop(self, process: Process) -> None:
        """A job's only command takes the whole tree along; one of several, its session and descendants."""
        is_only = self._started == 1 and self._processes[process] is self._latest
        await self._end(self.members if is_only else partial(self._family, process), [process])
        self._processes[process].concluded = True

    def _family(self, process: Process) -> list[int]:
        # In a scope the fork server signals its group, and the rest goes with the job.
        return inspection.strays([process.child.pid], None) if process.child.pid else []

    async def _end(self, members: Callable[[], list[int]], commands: list[Process]) -> None:
        """SIGTERM, the grace, then SIGKILL."""
        told = await self._find(members)
        _signal(told, signal.SIGTERM)
        for command in () if told else commands:
            command.signal(signal.SIGTERM)
            # A stopped process would not run its handler.
            command.signal(signal.SIGCONT)
        deadline, pause = anyio.current_time() + self._grace, 0.001
        while anyio.current_time() < min(deadline, self._latest_kill):
            await anyio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
            if not any(command.running for command in commands) and not await self._find(members):
                return
        # With no cgroup, descendants can be found only while their parent lives.
        await self._sweep(members)
        with anyio.move_on_after(_KILL_SECS):
            for command in commands:
                command.signal(signal.SIGKILL)
                await command.child.ended.wait()

    async def _sweep(self, members: Callable[[], list[int]]) -> None:
        for _ in range(_SWEEPS):
            if not (pids := await self._find(members)):
                return
            _signal(pids, signal.SIGKILL)
            await anyio.sleep(0.002)

    async def _find(self, members: Callable[[], list[int]]) -> list[int]:
        return members() if self.scope or not self._started else await anyio.to_thread.run_sync(members)

    def _retire(self, process: Process) -> None:
        process.streams.close()
        self.cpu_seconds = (self.cpu_seconds or 0) + process.child.cpu_seconds
        self._lost_one |= bool(process.child.error)
        self._leaders.update(filter(None, [process.child.pid]))

    def _new_evidence(self, argv: Sequence[str], resources: Resources) -> _Evidence:
        for process, known in list(self._processes.items()):
            if known.concluded and all(output.closed for output in process.streams.outputs):
                del self._processes[process]
                self._retire(process)
        running = [process for process in self._processes if process.running]
        before = self.scope.counts() if self.scope and self._latest else Counts()
        evidence = _Evidence(argv[0] in SHELLS, ">(" in argv[-1], resources, before, alone=not running)
        if not any(process.is_whole_job for process in running):
            if self._latest and running:
                self._latest.alone = False
            self._latest = evidence
            self._started += 1
        return evidence

    def _judge(self, evidence: _Evidence, status: int) -> Exit:
        """Names a limit only where the kernel, or our own measurement, says that it was met."""
        code, resources = 128 - status if status < 0 else status, evidence.resources
        killer = code - 128 if status < 0 or evidence.is_shell else None
        if evidence.breach:
            return _named(code, evidence.breach[0], f"the job was killed when it {evidence.breach[1]}")
        if killer == signal.SIGXFSZ:
            size = format_size(resources.max_file_size_bytes)
            return _named(code, "max_file_size_bytes", f"a file grew past {size}")
        if killer == signal.SIGXCPU and resources.cpu_seconds:
            return _named(code, "cpu_seconds", f"a process used its {resources.cpu_seconds}s of CPU time")
        if not ((scope := self.scope) and evidence.alone):
            return Exit(code)
        after = scope.counts()
        if after.oom_kills > evidence.before.oom_kills:
            if scope.tree.reached_own_memory_limit(scope):
                size = format_size(scope.resources.cgroup_memory_bytes)
                happened = f"the kernel killed a process when the job reached {size}"
                return _named(code, "cgroup_memory_bytes", happened)
            line = (
                "The kernel killed a process for lack of memory, below this job's own limit. All jobs share "
                f"{format_size(scope.tree.ceiling)}: run fewer at once, or raise host.memory_ceiling_bytes."
            )
            return Exit(code, None, line)
        if after.refused_forks > evidence.before.refused_forks:
            happened = f"the kernel refused a process or thread beyond {scope.resources.cgroup_pids_max}"
            return _named(code, "cgroup_pids_max", happened)
        return Exit(code)


def _named(code: int, field: str, happened: str) -> Exit:
    remedy = f"{_REMEDIES[field]}, or raise capabilities.resources.{field}"
    return Exit(code, field, f"resource_limit: {field} — {happened}. {remedy}.")


def _signal(pids: Iterable[int], number: int) -> None:
    signal_together(inspection.parents_first(filter(None, pids)), number)
