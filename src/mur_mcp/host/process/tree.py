"""A job's processes as a whole: their cgroup scope, and their end."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from mur_mcp.config.capabilities import SHELLS, Resources
from mur_mcp.errors import MurError
from mur_mcp.host.cgroups.delegation import Launcher
from mur_mcp.host.cgroups.scopes import Counts, Scope
from mur_mcp.host.process import evidence
from mur_mcp.host.process.evidence import Exit
from mur_mcp.host.process.fork_server import Launch
from mur_mcp.host.process.process import Pipe, Process
from mur_mcp.host.sandbox.spec import SandboxSpec


@dataclass
class _Command:
    is_shell: bool
    resources: Resources
    before: Counts
    # Counters belong to the scope, so they say nothing about one of several commands.
    alone: bool


class ProcessTree:
    def __init__(self, spec: SandboxSpec, find_launcher: Callable[[], Awaitable[Launcher]]) -> None:
        self._spec, self._find_launcher = spec, find_launcher
        self._launcher: Launcher | None = None
        self.scope: Scope | None = None
        self._closed = False
        self._processes: list[Process] = []
        self._leaders: set[int] = set()
        self._latest: _Command | None = None

    async def prepare(self) -> None:
        """Makes the scope, again if the last one went with a fork server that died."""
        if self._launcher and self._launcher.spawner.alive:
            return
        launcher = await self._find_launcher()
        if launcher is not self._launcher:
            self.scope = launcher.scope(self._spec.capabilities.resources, self._spec.work)
            self._launcher, self._latest = launcher, None

    def start(
        self, launch: Launch, resources: Resources, stdin: int, split_stderr: bool, rulesets: list[int]
    ) -> Process:
        """Takes ownership of `stdin` and `rulesets`."""
        assert self._launcher
        self._forget_ended()
        running = any(not process.child.ended.is_set() for process in self._processes)
        before = self.scope.counts() if self.scope and self._latest else Counts()
        if self._latest and running:
            self._latest.alone = False
        self._latest = command = _Command(launch[0][1] in SHELLS, resources, before, not running)
        pipes = [Pipe() for _ in range(1 + split_stderr)]
        streams = [stdin, pipes[0].far_end, pipes[1].far_end if split_stderr else os.dup(pipes[0].far_end)]
        child = self._launcher.spawner.spawn(launch, [*streams, *rulesets])
        process = Process(self._launcher.spawner, child, pipes, lambda status: self._judge(command, status))
        self._processes.append(process)
        return process

    def require_open(self) -> None:
        if self._closed:
            raise MurError("E-RUN-013", "the job's folders are too large, so it may start no more processes")

    def close_to_processes(self) -> None:
        self._closed = True
        if self.scope:
            self.scope.refuse_forks()

    async def clear(self) -> None:
        for process in self._processes:
            process.kill()
            for pipe in process.pipes:
                pipe.close()
        self._leaders.update(process.child.pid for process in self._processes if process.child.pid)
        if self.scope:
            await self.scope.remove()
        elif self._launcher and self._leaders:
            from mur_mcp.host.process.strays import kill_strays

            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(kill_strays, self._leaders, str(self._spec.home))
            self._launcher.spawner.tell("forget", list(self._leaders))

    def _forget_ended(self) -> None:
        self._leaders.update(process.child.pid for process in self._processes if process.child.pid)
        self._processes = [
            process
            for process in self._processes
            if not (process.child.ended.is_set() and all(pipe.closed for pipe in process.pipes))
        ]

    def _judge(self, command: _Command, status: int) -> Exit:
        code = 128 - status if status < 0 else status
        signalled = status < 0 or command.is_shell
        named = evidence.by_signal(code, code - 128, command.resources) if signalled else None
        if not named and self.scope and command.alone:
            named = evidence.by_counters(code, self.scope, command.before, self.scope.counts())
        return named or Exit(code)
