"""A job's sandbox: the back end that enforces it, what that achieves, and the job's use of it."""

import errno
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, BinaryIO

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.errors import MurError, Refusal, warning
from mur_mcp.process import kernel
from mur_mcp.process.inspection import listens_on
from mur_mcp.process.process import Process, Wiring
from mur_mcp.sandbox import hints, landlock_rules
from mur_mcp.sandbox.backend import Backend, Confinement
from mur_mcp.sandbox.cgroups.delegation import Launcher
from mur_mcp.sandbox.cgroups.scopes import Scope
from mur_mcp.sandbox.environment import Environments, granted_variables, steers
from mur_mcp.sandbox.files import Mode, open_confined
from mur_mcp.sandbox.policy import (
    CHANGE,
    READ_FILES,
    Aftermath,
    Policy,
    ReadOnly,
    SandboxSpec,
    inside,
    on_disk,
)
from mur_mcp.sandbox.process_tree import ProcessTree

if TYPE_CHECKING:
    from mur_mcp.sandbox.network.edge import Edge
    from mur_mcp.sandbox.network.gateway import Gateway

DOCTOR = "run `mur-mcp doctor` for the fix"
# A job that is done needs a hint only if it named a path or a variable, or met an error.
_MAY_NAME = re.compile(r"[/~$]|\.\.")
_MAY_COMPLAIN = re.compile(
    r"(?i)no such|denied|read-only|not (found|set|permitted|appear)|enoent|eacces|erofs|_"
)
_LEVELS = ("advisory", "scoped", "sealed")


@dataclass(eq=False)
class Enforcer:
    """A fork server, with its cgroups and the back end that confines its processes."""

    launcher: Launcher
    backend: Backend
    # The value of `host.sandbox` that it was chosen under.
    asked: str
    # Why each better back end is not in use.
    rejected: dict[str, str]
    # What the probe found wrong with this one.
    fault: str | None = None

    def confines(self) -> bool:
        return self.backend.confines() and not self.fault

    def gaps(self) -> list[str]:
        failed = [f"the sandbox failed its self-check: {self.fault}"] if self.fault else []
        if not kernel.LINUX:
            failed += [f"the {name} sandbox cannot be used: {why}" for name, why in self.rejected.items()]
        return self.backend.gaps() + failed

    async def close(self) -> None:
        await self.launcher.close()
        self.backend.tidy()

    @property
    def why_no_namespaces(self) -> str:
        if why := self.rejected.get("namespaces"):
            return f"namespaces cannot be used here ({why})"
        return f"host.sandbox is {self.asked}" if kernel.LINUX else "only Linux has namespaces"

    @property
    def namespaces_remedy(self) -> str:
        if not kernel.LINUX:
            return "run the server on Linux"
        return DOCTOR if "namespaces" in self.rejected else "remove `sandbox` from `host` in config.yaml"


@dataclass(frozen=True)
class Protection:
    """The containment that a capsule gets here, with its warnings and its record for the trace."""

    grants: Capabilities
    starts_processes: bool
    # None where the capsule needs no back end.
    enforcer: Enforcer | None

    @property
    def gaps(self) -> list[str]:
        return self.enforcer.gaps() if self.enforcer and self.starts_processes else []

    @property
    def achieved(self) -> str:
        if self.enforcer and self.enforcer.backend.remaps and self.grants.containment == "sealed":
            return "sealed"
        confined = not (self.enforcer and self.starts_processes) or self.enforcer.confines()
        return "scoped" if confined else "advisory"

    @property
    def shortfall(self) -> str | None:
        floor = self.grants.containment or "advisory"
        if not self.enforcer or _LEVELS.index(floor) <= _LEVELS.index(self.achieved):
            return None
        if floor == "sealed":
            return f"it needs namespaces, and {self.enforcer.why_no_namespaces}"
        return "; ".join(self.gaps)

    def warnings(self) -> list[str]:
        found = [warning("W-SEC-001", "; ".join(gaps))] if (gaps := self.gaps) else []
        network, enforcer = self.grants.network, self.enforcer if self.starts_processes else None
        if enforcer and network.allow and not (network.open or enforcer.backend.proxies):
            what = "network.allow lists hosts, which governs the model endpoint; subprocesses get no network"
            found.append(warning("W-SEC-003", f"{what}, since {enforcer.why_no_namespaces}"))
        return found

    def describe(self, scope: Scope | None) -> dict[str, Any]:
        """Murmur's `effective_grants`, with what is not enforced added."""
        grants = self.grants
        backend = self.enforcer.backend if self.enforcer and self.starts_processes else None
        described = {
            "declared_containment": grants.containment,
            "achieved_containment": self.achieved,
            "floor_met": not self.shortfall,
            "backend": backend and backend.name,
            "enforcement_tier": backend.tier() if backend else "none",
            "landlock_abi": landlock_rules.abi(),
            "filesystem_scope": grants.filesystem.scope,
            "read_only": grants.filesystem.read_only,
            "workdir_exec": grants.filesystem.workdir_exec,
            "network_allow": grants.network.allow,
            "unix_sockets": grants.network.unix_sockets,
            "shell_allow": grants.shell.allow,
            "spawn_allow": grants.spawn.allow,
            "env_allow": grants.env.allow,
            "interpreter_runtime_grants": (),
            "staged_runtime_grants": (),
            "resources": vars(grants.resources),
            "cgroup": scope and {"version": scope.tree.version, "route": scope.tree.route},
            "io_max": self._io_max(scope),
            "not_enforced": self.gaps + (backend.socket_gaps(grants.network) if backend else []),
        }
        return described | ({"shortfall_reason": self.shortfall} if self.shortfall else {})

    def _io_max(self, scope: Scope | None) -> dict[str, Any]:
        declared = {"declared_bytes_per_sec": self.grants.resources.cgroup_io_bytes_per_sec}
        if not (self.starts_processes and kernel.LINUX):
            return declared | {"status": "not-required"}
        if not scope:
            return declared | {"status": "not-probed", "reason": "there is no cgroup to probe"}
        if scope.io_problem:
            return declared | {"status": "unavailable", "reason": scope.io_problem}
        return declared | {"status": "enforced"}


def io_warnings(scope: Scope | None) -> list[str]:
    if not (scope and scope.io_problem):
        return []
    return [warning("W-SEC-021", f"cgroup_io_bytes_per_sec is not applied: {scope.io_problem}")]


class Sandbox:
    """Starts a job's processes and opens its files, under one policy.

    A job reaches the machine in no other way. All that it starts ends with `Host.sandbox`'s block.
    """

    def __init__(
        self, policy: Policy, job: "JobContext", protection: Protection, outer: "Sandbox | None" = None
    ) -> None:
        self.spec, self.cwd = policy.spec, policy.cwd
        self._policy, self._job, self._protection = policy, job, protection
        self._outermost: Sandbox = outer._outermost if outer else self
        self.warnings: list[str] = outer.warnings if outer else []
        # Filled in when the job's processes are gone.
        self.aftermath = Aftermath()
        self._narrowed: dict[tuple[Capabilities, tuple[Path, ...]], Sandbox] = {}
        self._ready: tuple[Confinement, dict[str, str]] | None = None
        self._readying = anyio.Lock(fast_acquire=True)
        self._root: int | None = None
        self._edge: Edge | None = None

    @property
    def effective_grants(self) -> dict[str, Any]:
        return self._protection.describe(self._job.scope)

    @property
    def containment(self) -> str:
        """What is achieved: `advisory`, `scoped` or `sealed`."""
        return self._protection.achieved

    @cached_property
    def lasting_folders(self) -> tuple[Path, ...]:
        """The project's home and temporary folders, if this job writes in them."""
        plan = self._policy.home_plan
        return () if plan.apart else tuple(Path(plan.lasting, name) for name in ("home", "tmp", "var-tmp"))

    def narrowed(self, capabilities: Capabilities, *, read: tuple[Path, ...] = ()) -> "Sandbox":
        """Has only what both it and this one are granted, and shares this one's cgroup."""
        if (capabilities, read) not in self._narrowed:
            both = capabilities.within(self.spec.capabilities)
            mounts = (*self.spec.mounts, *map(ReadOnly, read))
            policy = self._policy.narrowed(
                replace(self.spec, capabilities=both, work=self.cwd, mounts=mounts)
            )
            protection = replace(self._protection, grants=both)
            self._narrowed[capabilities, read] = Sandbox(policy, self._job, protection, self)
        return self._narrowed[capabilities, read]

    async def spawn(
        self,
        argv: Sequence[str],
        *,
        stdin: bytes | None = None,
        split_stderr: bool = False,
        interactive: bool = False,
        terminal: bool = False,
        env: Mapping[str, str] = MappingProxyType({}),
    ) -> Process:
        """An `interactive` process, or one on a `terminal`, takes its input from `Process.send`.

        `env` is added as it is, whatever the spec withholds.
        """
        await self._job.recover()
        tree, resources = self._job.tree, self.spec.capabilities.resources
        assert tree, "the spec said that it starts no process"
        with _making():
            confinement, variables = await self._prepared()
            variables = variables | dict(env)
            variables = self._edge.adjusted(variables) if self._edge else variables
            wiring = Wiring(stdin, split_stderr, interactive, terminal)
            return await tree.start(argv, confinement, variables, self.cwd, resources, wiring)

    def open_file(self, path: str, mode: Mode) -> BinaryIO:
        """Sees what the job's processes see. Call it in one of anyio's worker threads."""
        enforcer, spec = self._job.enforcer, self.spec
        if enforcer and enforcer.backend.remaps and (spec.starts_processes or spec.views):
            anyio.from_thread.run(self.open_root)
        return open_confined(self.cwd / path, mode, self._policy.access, self._root)

    async def open_root(self) -> None:
        """Makes the job's own file tree reachable from the server."""
        await self._job.recover()
        with _making():
            self._root = await self._confinement().root()

    def on_host(self, path: Path) -> Path:
        """Where the server finds a folder that the job sees at `path`, for as long as the sandbox lasts."""
        if any(path.is_relative_to(view.at) or view.at.is_relative_to(path) for view in self.spec.views):
            return Path(f"/proc/{os.getpid()}/fd/{self._outermost._root}{path}")
        return path

    def whole_folder_is_writable(self) -> bool:
        """For a WebAssembly guest, which gets a folder whole or not at all."""
        cwd = str(self.cwd)
        if any(os.path.realpath(place) != place for place in on_disk(self.spec.views, cwd)):
            raise MurError("E-CAP-002", f"{cwd} now leads elsewhere, through a symbolic link")
        rules = {cwd: self._policy.access(cwd)}
        rules |= {path: access for path, access in self._policy.rules.items() if inside(path, cwd)}
        if closed := [path for path, access in rules.items() if not access & READ_FILES]:
            what = f"a component cannot be kept out of {closed[0]}, in its folder"
            raise Refusal(what, "give it another folder")
        return all(access & CHANGE for access in rules.values())

    def listens_on(self, port: int) -> bool:
        """Whether one of this job's own processes listens there."""
        return bool(self._job.tree and listens_on(self._job.tree.members(), port))

    async def publish(self, port: int, host_port: int = 0) -> str | None:
        """A URL on the host's loopback for a port on the job's own. None if the job has the host's."""
        from mur_mcp.sandbox.network import edge

        with _making():
            return await edge.publish(self._confinement(), port, self._job.serve, host_port)

    async def open_gateway(self, gateway: "Gateway") -> str:
        """The URL at which the processes started from now on reach it."""
        await self._job.recover()
        with _making():
            confinement, _ = await self._prepared()
            return await self._opened_edge(confinement).open(gateway)

    def note_denied(self, host: str) -> None:
        """Records a `host:port` that a component was refused. Any thread may call it."""
        self._job.denied_hosts.setdefault(host)

    def granted_variables(self) -> dict[str, str]:
        return granted_variables(self.spec, self.spec.capabilities.env.allow)

    def denial_hint(self, output: str, *, command: str = "", failed: bool = True) -> str | None:
        """What the command may have lacked, and the grant for it."""
        job, most = self._job, self.spec.capabilities.resources.max_processes
        if failed and not job.scope and (hint := hints.process_limit_hint(output, most)):
            return hint
        withheld = job.environments.withheld(self.spec)
        steered = any(steers(name, command) for name in withheld)
        if not (failed or steered or _MAY_NAME.search(command) or _MAY_COMPLAIN.search(output)):
            return None
        backend = job.enforcer.backend if job.enforcer and job.enforcer.confines() else None
        return hints.Evidence(self._policy, command, output, failed).hint(
            backend, withheld, list(job.denied_hosts)
        )

    def close_to_processes(self) -> None:
        if self._job.tree:
            self._job.tree.close_to_processes()

    def _confinement(self) -> Confinement:
        return self._job.confinement(self._policy, self._outermost._policy)

    async def _prepared(self) -> tuple[Confinement, dict[str, str]]:
        """Its confinement, with the variables that go with it."""
        async with self._readying:
            confinement = self._confinement()
            if not self._ready or self._ready[0] is not confinement:
                self._edge = None
                proxy_port = await self._start_proxy(confinement)
                variables = self._job.environments.variables(self._policy, confinement, proxy_port)
                if secrets := self.spec.capabilities.secrets:
                    variables |= await self._opened_edge(confinement).open_secrets(secrets)
                for port, host_port in self.spec.forwards if self._outermost is self else ():
                    from mur_mcp.sandbox.network import edge

                    await edge.forward(confinement, port, host_port, self._job.serve)
                self._ready = confinement, variables
            return self._ready

    async def _start_proxy(self, confinement: Confinement) -> int | None:
        job, network, shared = self._job, self._policy.network, self.spec.loopback
        if not (job.tree and network.allow and (shared or not network.open)):
            return None
        edge = self._opened_edge(confinement)
        return await edge.start_proxy(network.allow, job.denied_hosts.setdefault, shared=bool(shared))

    def _opened_edge(self, confinement: Confinement) -> "Edge":
        from mur_mcp.sandbox.network.edge import Edge  # loads the HTTP libraries

        assert self._job.tree
        self._edge = self._edge or Edge(confinement, self._job.serve, self._job.tree.members)
        return self._edge


@contextmanager
def _making() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and error.filename:
            raise
        raise MurError("E-RUN-014", f"the job's sandbox could not be made: {error}") from None


class JobContext:
    """What a job's sandbox shares with those narrowed from it: the process tree and background tasks."""

    def __init__(
        self,
        spec: SandboxSpec,
        enforcer: Enforcer | None,
        replacement: Callable[[], Awaitable[Enforcer]],
        environments: Environments,
        tasks: TaskGroup,
    ) -> None:
        self._spec, self.enforcer, self._replacement, self._tasks = spec, enforcer, replacement, tasks
        self.environments, self.tree = environments, self._new_tree()
        # Each `host:port` that the proxy has refused, in order.
        self.denied_hosts: dict[str, None] = {}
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
        with anyio.CancelScope(shield=True):
            while self._confinements:
                await self._confinements.popitem()[1].close(emptied=emptied)
        used = (tree.cpu_seconds, tree.peak_memory_bytes, tree.killed_leftovers) if tree else (None, None, 0)
        return Aftermath(*used, tuple(self.denied_hosts))

    def _new_tree(self) -> ProcessTree | None:
        spec = self._spec
        if not (self.enforcer and spec.starts_processes):
            return None
        return ProcessTree(self.enforcer.launcher, spec.capabilities.resources, spec.work, spec.stop_grace)
