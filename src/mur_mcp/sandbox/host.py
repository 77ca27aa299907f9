"""This machine as a place to run jobs: the choice of a back end, and the making of sandboxes."""

import errno
import logging
import math
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.settings import HostSettings
from mur_mcp.errors import MurError, warning
from mur_mcp.process import kernel
from mur_mcp.sandbox.backend import Backend
from mur_mcp.sandbox.backends.landlock import OFF_WINDOWS, ON_WINDOWS, Landlock, windows_drive
from mur_mcp.sandbox.backends.namespaces import Namespaces
from mur_mcp.sandbox.backends.seatbelt import Seatbelt
from mur_mcp.sandbox.cgroups.ceiling import MemoryCeiling
from mur_mcp.sandbox.cgroups.delegation import Launcher, start_launcher, sweep_dead_servers
from mur_mcp.sandbox.cgroups.scopes import Scope, destroy
from mur_mcp.sandbox.defaults import Defaults
from mur_mcp.sandbox.environment import Environments
from mur_mcp.sandbox.own_folders import sweep_short_tmp
from mur_mcp.sandbox.policy import Policy, SandboxSpec, inode
from mur_mcp.sandbox.probe import self_check
from mur_mcp.sandbox.project_home import JobHome
from mur_mcp.sandbox.sandbox import DOCTOR, Enforcer, JobContext, Protection, Sandbox, io_warnings
from mur_mcp.sandbox.tool_settings import stamp

_DISK_TROUBLE = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE)]
_HURRIED_GRACE_SECS = 0.12
_TIDY_SECS = 2

log = logging.getLogger(__name__)


class Host:
    """Says what can run here, and makes each job's sandbox.

    A server has one. It owns the fork server, the server's cgroups and the survey of the machine.
    """

    most_jobs = staticmethod(kernel.most_jobs)

    def __init__(self, settings: HostSettings, mur_home: Path) -> None:
        self._settings, self._mur_home = settings, mur_home
        self._environments = Environments()
        self._defaults: Defaults | None = None
        self._furnished: dict[str, object] = {}
        # The lasting folders that jobs have just used; and of each, its size and the disk's free space once.
        self._homes_used: set[str] = set()
        self._measured: dict[str, tuple[int, int]] = {}
        self.memory = MemoryCeiling(settings.memory_ceiling_bytes)
        # Set by `open_host`.
        self.tasks: TaskGroup
        # The last is current. The others serve the jobs that they had when `host.sandbox` changed.
        self._enforcers: list[Enforcer] = []
        self._choosing = anyio.Lock()
        self._jobs: set[JobContext] = set()
        self._latest_kill = math.inf
        self._tidying = self._warned = False

    @property
    def settings(self) -> HostSettings:
        return self._settings

    @settings.setter
    def settings(self, settings: HostSettings) -> None:
        if settings != self._settings:
            self._settings = settings
            tree = self._enforcers[-1].launcher.tree if self._enforcers else None
            self.memory.apply(settings.memory_ceiling_bytes, tree)

    async def enforcer(self) -> Enforcer:
        """The back end in use, which is chosen on first need."""
        if not self._has_enforcer():
            async with self._choosing:
                if not self._has_enforcer():
                    kernel.raise_own_file_limit()
                    await sweep_short_tmp()
                    self._enforcers.append(await self._choose(self.settings.sandbox))
                    launcher = self._enforcers[-1].launcher
                    launcher.spawner.on_death = lambda: self.tasks.start_soon(self._bury, launcher)
                    self.memory.apply(self.settings.memory_ceiling_bytes, launcher.tree)
        return self._enforcers[-1]

    async def _probe(self, enforcer: Enforcer) -> str | None:
        """Tries granted and closed actions in a real sandbox, and says what went wrong."""
        (private := self._mur_home / "mcp").mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="probe-", dir=private, ignore_cleanup_errors=True) as scratch:
            try:
                signals = not any("signal" in gap for gap in enforcer.gaps())
                return await self_check(
                    partial(self.sandbox, enforcer=enforcer), Path(scratch), signals=signals
                )
            finally:
                enforcer.backend.tidy()

    async def can_remap(self) -> bool:
        """Whether `Bind` and `Overlay` mounts work."""
        return (await self.enforcer()).backend.remaps

    async def admit(
        self, grants: Capabilities, *, starts_processes: bool, private_loopback: bool = False
    ) -> list[str]:
        """Raises if such a job cannot start here; else returns its warnings."""
        enforcer, found = await self._admitted(grants, starts_processes, private_loopback)
        # The default rate is best effort, and most hosts do not delegate io; only a declared one is news.
        declared = grants.resources.model_fields_set
        if enforcer and starts_processes and {"cgroup_io_bytes_per_sec", "cgroup_cpu_percent"} & declared:
            async with self.throwaway_scope(grants, self._mur_home) as scope:
                found += io_warnings(scope) if "cgroup_io_bytes_per_sec" in declared else []
        return found

    async def explain(self, grants: Capabilities, work: Path, *, starts_processes: bool) -> dict[str, Any]:
        protection = Protection(grants, starts_processes, enforcer := await self.enforcer())
        if not starts_processes:
            return protection.describe(None) | {"warnings": []}
        async with self.throwaway_scope(grants, work) as scope:
            found = self._scope_warnings(enforcer.launcher) + protection.warnings() + io_warnings(scope)
            return protection.describe(scope) | {"warnings": found}

    @asynccontextmanager
    async def throwaway_scope(self, grants: Capabilities, work: Path) -> AsyncIterator[Scope | None]:
        tree = (await self.enforcer()).launcher.tree
        scope = tree.scope(grants.resources, work) if tree else None
        try:
            yield scope
        finally:
            if scope:
                await scope.remove()

    @asynccontextmanager
    async def sandbox(self, spec: SandboxSpec, enforcer: Enforcer | None = None) -> AsyncIterator[Sandbox]:
        """No process of the job outlives this block. Only the probe names an `enforcer`."""
        warnings: list[str] = []
        if not enforcer:
            enforcer, warnings = await self._admitted(
                spec.capabilities, spec.starts_processes, bool(spec.loopback)
            )
        if spec.views:
            enforcer = enforcer or await self.enforcer()
            _require(enforcer, enforcer.backend.remaps, "a copy at the project's own path")
        if enforcer and not enforcer.backend.remaps and (drive := windows_drive(str(spec.work))):
            warnings.append(warning("W-SEC-001", f"{spec.work} lies on {drive}, {ON_WINDOWS}", OFF_WINDOWS))
        make = partial(
            Policy, spec, self._mur_home, self._survey(spec), bool(enforcer and enforcer.backend.remaps)
        )
        policy = await anyio.to_thread.run_sync(make) if spec.capabilities.filesystem.deny else make()
        home = JobHome(policy) if spec.starts_processes else None
        job = JobContext(spec, enforcer, self._usable_enforcer, self._environments, self.tasks)
        sandbox = Sandbox(policy, job, Protection(spec.capabilities, spec.starts_processes, enforcer))
        self._jobs.add(job)
        try:
            if job.tree:
                job.tree.hurry(self._latest_kill)
            if home:
                await home.open(self._furnished)
            sandbox.warnings += warnings + io_warnings(job.scope)
            if spec.views:
                await sandbox.open_root()
            yield sandbox
        finally:
            sandbox.aftermath = await job.close()
            self._jobs.remove(job)
            if home:
                sandbox.aftermath = replace(sandbox.aftermath, **await home.close())
                self._homes_used.add(policy.home_plan.lasting)
            if enforcer and not self._tidying:
                self._tidying = True
                self.tasks.start_soon(self._tidy)

    async def memory_ceiling(self) -> int | None:
        """For all jobs together. None where no cgroup bounds their memory."""
        return self.memory.size if (await self.enforcer()).launcher.tree else None

    def reserve_memory(self, size: int) -> bool:
        """Counts a WebAssembly guest's memory against the ceiling. Any thread may call it."""
        return self.memory.reserve(size)

    def release_memory(self, size: int) -> None:
        self.memory.release(size)

    def hurry(self) -> None:
        """The server is leaving, so every grace between SIGTERM and SIGKILL is cut short."""
        self._latest_kill = min(self._latest_kill, anyio.current_time() + _HURRIED_GRACE_SECS)
        for job in self._jobs:
            if job.tree:
                job.tree.hurry(self._latest_kill)

    async def close(self) -> None:
        while self._enforcers:
            await self._enforcers.pop().close()

    def _has_enforcer(self) -> bool:
        if not self._enforcers:
            return False
        last = self._enforcers[-1]
        # A choice that a passing lack of disk or descriptors spoiled is made again, once no job rests on it.
        spoiled = any(words in str((last.fault, last.rejected)) for words in _DISK_TROUBLE)
        stands = not spoiled or any(job.enforcer is last for job in self._jobs)
        return stands and last.launcher.spawner.alive and last.asked == self.settings.sandbox

    def _survey(self, spec: SandboxSpec) -> Defaults:
        known = self._defaults
        settings = known.settings if known and known.settings.is_current() else None
        if spec.environ is not None:
            return Defaults(spec.environ, settings)
        unchanged = known and settings and all(stamp(path) == then for path, then in known.stamps.items())
        if not (known and unchanged and all(inode(path) == then for path, then in known.inodes.items())):
            self._defaults = known = Defaults(os.environ, settings)
        return known

    @property
    def no_cgroup_fix(self) -> str:
        return (
            "run it in a systemd user session (`loginctl enable-linger`), or in a cgroup delegated to it "
            "alone; or accept rlimits alone with the line `host: {allow_no_cgroup: true}` "
            f"in {self._mur_home}/config.yaml"
        )

    async def _choose(self, asked: str) -> Enforcer:
        """The first back end that starts and passes the probe. The last does what the kernel can."""
        candidates: list[type[Backend]] = [Namespaces if kernel.LINUX else Seatbelt, Landlock]
        rejected: dict[str, str] = {}
        for kind in (kind for kind in candidates if asked in ("auto", kind.name)):
            enforcer = Enforcer(await start_launcher(self.memory.size), kind(), asked, rejected)
            try:
                await enforcer.backend.start(enforcer.launcher.spawner)
                if enforcer.confines():
                    enforcer.fault = await self._probe(enforcer)
            except OSError as error:
                enforcer.fault = str(error)
            except BaseException:
                await enforcer.close()
                raise
            if not enforcer.fault or kind is Landlock:
                return enforcer
            rejected[kind.name] = enforcer.fault
            await enforcer.close()
        why = rejected.get(asked, "this system does not have it")
        remedy = f"remove `sandbox` from `host` in config.yaml, or {DOCTOR}"
        raise MurError("E-CAP-003", f"host.sandbox is {asked}, which cannot be used here: {why}", remedy)

    async def _admitted(
        self, grants: Capabilities, starts_processes: bool, private_loopback: bool
    ) -> tuple[Enforcer | None, list[str]]:
        """The back end for such a job, if it needs one, and the job's warnings."""
        sealed = grants.containment == "sealed"
        enforcer = (
            await self._usable_enforcer() if starts_processes else await self.enforcer() if sealed else None
        )
        protection = Protection(grants, starts_processes, enforcer)
        if enforcer and (reason := protection.shortfall):
            remedy = f"{enforcer.namespaces_remedy}, or lower `containment`" if sealed else None
            raise MurError("E-CAP-003", f"containment: {grants.containment} is not met: {reason}", remedy)
        if not (enforcer and starts_processes):
            return enforcer, []
        _require(enforcer, enforcer.backend.private_loopback or not private_loopback, "ports: private")
        reaches_gateway = grants.network.open or enforcer.backend.proxies
        _require(enforcer, reaches_gateway or not grants.secrets, "capabilities.secrets on a closed network")
        return enforcer, self._scope_warnings(enforcer.launcher) + protection.warnings()

    async def _usable_enforcer(self) -> Enforcer:
        enforcer = await self.enforcer()
        launcher = enforcer.launcher
        if not (enforcer.confines() or self.settings.allow_unconfined):
            what = f"nothing can confine this capsule's processes: {'; '.join(enforcer.gaps())}"
            accept = f"the line `host: {{allow_unconfined: true}}` in {self._mur_home}/config.yaml"
            raise MurError("E-CAP-003", what, f"{DOCTOR}, or let jobs do all that you can with {accept}")
        if not launcher.tree and kernel.LINUX and not self.settings.allow_no_cgroup:
            # The next call looks again, since the operator may have mended the host by then.
            if not any(job.enforcer is enforcer for job in self._jobs):
                launcher.spawner.close()
            what = f"no cgroup can bound this capsule's processes ({'; '.join(launcher.problems)})"
            raise MurError("E-RUN-012", what, self.no_cgroup_fix)
        return enforcer

    def _scope_warnings(self, launcher: Launcher) -> list[str]:
        if launcher.tree:
            return []
        what = "jobs run under rlimits alone: there is no bound on a process tree"
        watched = ", and no memory bound at all from the kernel; both are watched, as a best effort"
        line = warning("W-SEC-010", what if kernel.LINUX else what + watched)
        if not self._warned:
            self._warned = True
            log.warning("%s", line)
        return [line]

    async def _tidy(self) -> None:
        """Soon after a job, drops what was kept for the next one, and fork servers that have none left."""
        await anyio.sleep(_TIDY_SECS)
        self._tidying = False
        busy = {job.enforcer for job in self._jobs}
        for enforcer in self._enforcers[:-1]:
            if enforcer not in busy and enforcer in self._enforcers:
                self._enforcers.remove(enforcer)
                await enforcer.close()
        for enforcer in self._enforcers:
            enforcer.backend.tidy()
        while self._homes_used:
            await self._bound_home(self._homes_used.pop())

    async def _bound_home(self, folder: str) -> None:
        """It is measured again only when the disk has filled by enough to take it over its bound."""
        from mur_mcp.sandbox.home_upkeep import trim

        with suppress(OSError):
            most, free = self.settings.project_home_max_bytes, shutil.disk_usage(folder).free
            size, free_then = self._measured.get(folder, (math.inf, free))
            if size + abs(free_then - free) > most:
                size = await anyio.to_thread.run_sync(trim, Path(folder), most, abandon_on_cancel=True)
                self._measured[folder] = size, shutil.disk_usage(folder).free

    async def _bury(self, launcher: Launcher) -> None:
        """A fork server that was killed could not clear its trees."""
        await destroy(launcher.tree.roots if launcher.tree else [])
        await launcher.close()


def _require(enforcer: Enforcer, able: bool, what: str) -> None:
    if not able:
        what = f"{what} needs namespaces, and {enforcer.why_no_namespaces}"
        raise MurError("E-CAP-003", what, enforcer.namespaces_remedy)


@asynccontextmanager
async def open_host(settings: HostSettings, mur_home: Path) -> AsyncIterator[Host]:
    await sweep_dead_servers()
    host, failure = Host(settings, mur_home), None
    async with anyio.create_task_group() as host.tasks:
        try:
            yield host
        except Exception as error:
            failure = error  # raised outside, where the group does not wrap it
        finally:
            host.tasks.cancel_scope.cancel()
            await host.close()
    if failure:
        raise failure
