"""This machine, as a place to run jobs."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.settings import HostSettings
from mur_mcp.errors import MurError, warning
from mur_mcp.host import kernel
from mur_mcp.host.cgroups.delegation import Launcher, start_launcher, sweep_dead_servers
from mur_mcp.host.cgroups.scopes import Scope, destroy
from mur_mcp.host.process.rlimits import raise_own_file_limit
from mur_mcp.host.process.tree import ProcessTree
from mur_mcp.host.sandbox import environment
from mur_mcp.host.sandbox.protection import Protection, io_warnings
from mur_mcp.host.sandbox.sandbox import Sandbox, Surroundings
from mur_mcp.host.sandbox.short_paths import short_path
from mur_mcp.host.sandbox.spec import SandboxSpec

NO_CGROUP_FIX = (
    "run it in a systemd user session (`loginctl enable-linger`), or in a cgroup delegated to it alone; "
    "or set host.allow_no_cgroup: true in config.yaml to accept rlimits alone"
)
_EXIT_SECS = 0.1

log = logging.getLogger(__name__)


class Host:
    def __init__(self, settings: HostSettings, mur_home: Path) -> None:
        self.settings, self._mur_home = settings, mur_home
        self._caches = mur_home / "mcp/caches"
        self._git_config = mur_home / "mcp/gitconfig"
        self._launcher: Launcher | None = None
        self._starting = anyio.Lock()
        self._tidying: set[asyncio.Task[None]] = set()
        self._warned = False
        self._variables = environment.inherited_variables()

    async def launcher(self) -> Launcher:
        if self._launcher and self._launcher.spawner.alive:
            return self._launcher
        async with self._starting:
            if not (self._launcher and self._launcher.spawner.alive):
                raise_own_file_limit()
                await anyio.to_thread.run_sync(environment.write_git_identity, self._git_config)
                self._launcher = launcher = await start_launcher(self.settings.memory_ceiling_bytes)
                launcher.spawner.on_death = lambda: self._bury(launcher)
            return self._launcher

    async def admit(self, grants: Capabilities, *, starts_processes: bool) -> list[str]:
        protection = Protection(grants, starts_processes)
        protection.require_floor()
        if not starts_processes:
            return protection.warnings()
        found = self._scope_warnings(await self._usable_launcher()) + protection.warnings()
        # The default rate is best effort, and most hosts do not delegate io; only a declared one is news.
        if {"cgroup_io_bytes_per_sec", "cgroup_cpu_percent"} & grants.resources.model_fields_set:
            async with self.throwaway_scope(grants, self._mur_home) as scope:
                found += (
                    io_warnings(scope)
                    if "cgroup_io_bytes_per_sec" in grants.resources.model_fields_set
                    else []
                )
        return found

    async def explain(self, grants: Capabilities, work: Path, *, starts_processes: bool) -> dict[str, Any]:
        protection = Protection(grants, starts_processes)
        if not starts_processes:
            return protection.describe(None) | {"warnings": protection.warnings()}
        async with self.throwaway_scope(grants, work) as scope:
            found = self._scope_warnings(await self.launcher()) + protection.warnings() + io_warnings(scope)
            return protection.describe(scope) | {"warnings": found}

    @asynccontextmanager
    async def throwaway_scope(self, grants: Capabilities, work: Path) -> AsyncIterator[Scope | None]:
        scope = (await self.launcher()).scope(grants.resources, work)
        try:
            yield scope
        finally:
            if scope:
                await scope.remove()

    @asynccontextmanager
    async def sandbox(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        """No process of the job outlives this block."""
        protection = Protection(spec.capabilities, spec.starts_processes)
        protection.require_floor()
        processes, cache = ProcessTree(spec, self._usable_launcher), self._caches / spec.name
        found = protection.warnings()
        try:
            if spec.starts_processes:
                await processes.prepare()
                found += self._scope_warnings(await self.launcher()) + io_warnings(processes.scope)
                if not cache.exists():
                    environment.make_cache(cache)
            tmp = short_path(spec.tmp) if spec.starts_processes else str(spec.tmp)
            yield Sandbox(
                spec,
                Surroundings(
                    processes, str(self._mur_home), cache, self._git_config, tmp, found, self._variables
                ),
            )
        finally:
            await processes.clear()

    async def close(self) -> None:
        if self._launcher:
            self._launcher.spawner.close()
            with anyio.move_on_after(_EXIT_SECS, shield=True):
                while self._launcher.spawner.process.poll() is None:
                    await anyio.sleep(0.002)

    async def _usable_launcher(self) -> Launcher:
        launcher = await self.launcher()
        if not launcher.tree and kernel.LINUX and not self.settings.allow_no_cgroup:
            # The next call looks again, since the operator may have mended the host by then.
            launcher.spawner.close()
            what = f"no cgroup can bound this capsule's processes ({'; '.join(launcher.problems)})"
            raise MurError("E-RUN-012", what, NO_CGROUP_FIX)
        return launcher

    def _scope_warnings(self, launcher: Launcher) -> list[str]:
        if launcher.tree:
            return []
        memory = "" if kernel.LINUX else ", and no memory bound at all"
        line = warning(
            "W-SEC-010", f"jobs run under rlimits alone: there is no bound on a process tree{memory}"
        )
        if not self._warned:
            self._warned = True
            log.warning("%s", line)
        return [line]

    def _bury(self, launcher: Launcher) -> None:
        """A fork server that was killed could not clear its trees."""

        async def tidy() -> None:
            await destroy(launcher.tree.roots if launcher.tree else [])
            launcher.spawner.process.communicate()

        self._tidying.add(task := asyncio.create_task(tidy()))
        task.add_done_callback(self._tidying.discard)


@asynccontextmanager
async def open_host(settings: HostSettings, mur_home: Path) -> AsyncIterator[Host]:
    await sweep_dead_servers()
    host = Host(settings, mur_home)
    try:
        yield host
    finally:
        await host.close()
