"""What a job's sandbox shares with those narrowed from it, and the order in which all of it ends."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup

from mur_mcp.process import kernel
from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.cgroups.scopes import Scope
from mur_mcp.sandbox.choice import Enforcer
from mur_mcp.sandbox.policy import Policy
from mur_mcp.sandbox.process_tree import ProcessTree
from mur_mcp.sandbox.spec import Aftermath, SandboxSpec


class JobContext:
    """One job's process tree, its confinements and the tasks that serve them."""

    def __init__(
        self,
        spec: SandboxSpec,
        enforcer: Enforcer | None,
        replacement: Callable[[], Awaitable[Enforcer]],
        tasks: TaskGroup,
    ) -> None:
        self._spec, self.enforcer, self._replacement, self._tasks = spec, enforcer, replacement, tasks
        self.tree = self._new_tree()
        self.denied_hosts: list[str] = []
        self._confinements: dict[Policy, Confinement] = {}
        self._serving: list[anyio.CancelScope] = []

    @property
    def scope(self) -> Scope | None:
        return self.tree.scope if self.tree else None

    async def recover(self) -> None:
        """Starts afresh if the fork server has died, and taken the job's processes along."""
        if self.enforcer and not self.enforcer.launcher.spawner.alive:
            enforcer = await self._replacement()
            if enforcer is not self.enforcer:
                await self.close()
                self.enforcer = enforcer
                self.tree = self._new_tree()

    def confinement(self, policy: Policy, outermost: Policy) -> Confinement:
        """Made on first use, since many jobs never start a process."""
        assert self.enforcer
        if policy not in self._confinements:
            outer = None if policy is outermost else self.confinement(outermost, outermost)
            self._confinements[policy] = self.enforcer.backend.confine(policy, outer)
            if self.tree and not (outer or kernel.LINUX):
                self.serve(partial(self.tree.watch, self._spec.capabilities.resources))
        return self._confinements[policy]

    def serve(self, service: Callable[[], Awaitable[object]]) -> None:
        """Runs it in the background until the job ends."""
        self._serving.append(scope := anyio.CancelScope())

        async def run() -> None:
            with scope, suppress(OSError):
                await service()

        self._tasks.start_soon(run)

    async def close(self) -> Aftermath:
        tree = self.tree
        emptied = await tree.clear() if tree else True
        while self._serving:
            self._serving.pop().cancel()
        wrote_tmp = any(confinement.wrote_tmp() for confinement in self._confinements.values())
        with anyio.CancelScope(shield=True):
            while self._confinements:
                await self._confinements.popitem()[1].close(emptied=emptied)
        used = (tree.cpu_seconds, tree.peak_memory_bytes, tree.killed_leftovers) if tree else (None, None, 0)
        return Aftermath(*used, tuple(dict.fromkeys(self.denied_hosts)), wrote_tmp)

    def _new_tree(self) -> ProcessTree | None:
        spec = self._spec
        if not (self.enforcer and spec.starts_processes):
            return None
        launcher = self.enforcer.launcher
        scope = launcher.scope(spec.capabilities.resources, spec.work)
        return ProcessTree(launcher.spawner, scope, spec.stop_grace)
