"""One capsule's confinement within a job: what its processes and its file tools may touch."""

import errno
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO

import anyio

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.errors import MurError, Refusal
from mur_mcp.process.listening import listens_on
from mur_mcp.process.process import Process
from mur_mcp.process.rlimits import rlimits
from mur_mcp.process.spawner import Launch
from mur_mcp.process.streams import Streams
from mur_mcp.sandbox import hints, job_network
from mur_mcp.sandbox.access import CHANGE, READ_FILES, inside
from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.environment import Environments, granted_variables
from mur_mcp.sandbox.files import Mode, open_confined
from mur_mcp.sandbox.job_context import JobContext
from mur_mcp.sandbox.policy import Policy, on_disk
from mur_mcp.sandbox.protection import Protection
from mur_mcp.sandbox.spec import Aftermath


class Sandbox:
    """Starts a job's processes and opens its files, under one policy."""

    def __init__(
        self, policy: Policy, job: JobContext, environments: Environments, outer: "Sandbox | None" = None
    ) -> None:
        self.spec, self.cwd = policy.spec, policy.cwd
        self._policy, self._job, self._environments = policy, job, environments
        self._outermost: Sandbox = outer._outermost if outer else self
        self.warnings: list[str] = outer.warnings if outer else []
        # Filled in when the job's processes are gone.
        self.aftermath = Aftermath()
        self._narrowed: dict[tuple[Capabilities, tuple[Path, ...]], Sandbox] = {}
        self._ready: tuple[Confinement, dict[str, str]] | None = None
        self._readying = anyio.Lock(fast_acquire=True)
        self._root: int | None = None

    @property
    def effective_grants(self) -> dict[str, Any]:
        return self._protection.describe(self._job.scope)

    @property
    def containment(self) -> str:
        """What is achieved: `advisory`, `scoped` or `sealed`."""
        return self._protection.achieved

    @property
    def denied_hosts(self) -> tuple[str, ...]:
        """Each `host:port` that the proxy has refused so far."""
        return tuple(dict.fromkeys(self._job.denied_hosts))

    def narrowed(self, capabilities: Capabilities, *, read: tuple[Path, ...] = ()) -> "Sandbox":
        """Has only what both it and this one are granted, and shares this one's cgroup."""
        if (capabilities, read) not in self._narrowed:
            both = capabilities.within(self.spec.capabilities)
            spec = replace(self.spec, capabilities=both, work=self.cwd, read=self.spec.read + read)
            policy = self._policy.narrowed(spec)
            self._narrowed[capabilities, read] = Sandbox(policy, self._job, self._environments, self)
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
        if any("\0" in word for word in argv):
            raise MurError("E-ARG-001", "the command holds a NUL character", "remove it")
        await self._job.recover()
        tree, resources = self._job.tree, self.spec.capabilities.resources
        assert tree, "the spec said that it starts no process"
        with _making():
            confinement, variables = await self._prepared()
        variables = variables | ({"TERM": "xterm-256color"} if terminal else {}) | dict(env)
        program = self._environments.find(argv[0], variables.get("PATH"))
        if tree.scope:
            joins, limits = tree.scope.joins, rlimits(resources, scoped=True)
        else:
            joins, limits = [], await anyio.to_thread.run_sync(partial(rlimits, resources, scoped=False))
        tree.require_open()
        launch = Launch(program, list(argv), variables, str(self.cwd), joins, list(limits.items()), terminal)
        launch = launch._replace(exits=tree.exits)
        with _making():
            ends = await confinement.open_terminal() if terminal else None
            launch = await confinement.wrap(launch)
        given = None if interactive or terminal else self._input(stdin)
        process = tree.start(
            launch, argv[0], resources, Streams(given, split_stderr=split_stderr, terminal=ends)
        )
        if stdin and given is None:
            self._job.serve(partial(process.send, stdin))
        return process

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
        if any(
            inside(str(path), str(view.at)) or inside(str(view.at), str(path)) for view in self.spec.views
        ):
            return Path(f"/proc/{os.getpid()}/fd/{self._outermost._root}{path}")
        return Path(on_disk(self.spec.views, str(path))[0])

    def whole_folder_is_writable(self) -> bool:
        """For a WebAssembly guest, which gets a folder whole or not at all."""
        cwd = str(self.cwd)
        if any(os.path.realpath(place) != place for place in on_disk(self.spec.views, cwd)):
            raise MurError("E-CAP-002", f"{cwd} now leads elsewhere, through a symbolic link")
        rules = {cwd: self._policy.access(cwd)}
        rules |= {path: access for path, access in self._policy.rules().items() if inside(path, cwd)}
        if closed := [path for path, access in rules.items() if not access & READ_FILES]:
            raise Refusal(
                f"a component cannot be kept out of {closed[0]}, in its folder", "give it another folder"
            )
        return all(access & CHANGE for access in rules.values())

    def listens_on(self, port: int) -> bool:
        """Whether one of this job's own processes listens there."""
        return bool(self._job.tree and listens_on(self._job.tree.members(), port))

    async def publish(self, port: int) -> str | None:
        """A URL on the host's loopback for a port on the job's own. None if the job has the host's."""
        with _making():
            return await job_network.publish(self._job, self._confinement(), port)

    def granted_variables(self) -> dict[str, str]:
        return granted_variables(self.spec, self.spec.capabilities.env.allow)

    def denial_hint(self, output: str) -> str | None:
        enforcer, grants = self._job.enforcer, self.spec.capabilities
        if not self._job.scope and (hint := hints.process_limit_hint(output, grants.resources.max_processes)):
            return hint
        if not (enforcer and enforcer.backend.confines()):
            return None
        variables = [name for name in self._environments.redacted if name not in grants.env.allow]
        files = self._policy.shared().redacted
        return hints.denial_hint(
            output, grants.network, enforcer.backend, files, variables, self.denied_hosts
        )

    def close_to_processes(self) -> None:
        if self._job.tree:
            self._job.tree.close_to_processes()

    @property
    def _protection(self) -> Protection:
        return Protection(self.spec.capabilities, self.spec.starts_processes, self._job.enforcer)

    def _confinement(self) -> Confinement:
        return self._job.confinement(self._policy, self._outermost._policy)

    async def _prepared(self) -> tuple[Confinement, dict[str, str]]:
        """Its confinement, with the variables that go with it."""
        async with self._readying:
            self._environments.prepare_cache(self._policy)
            confinement = self._confinement()
            if not self._ready or self._ready[0] is not confinement:
                proxy_port = await job_network.start_proxy(self._job, self._policy, confinement)
                if (tree := self._job.tree) and not (tree.scope or tree.mark):
                    tree.mark = await confinement.process_mark()
                self._ready = confinement, self._environments.variables(self._policy, confinement, proxy_port)
            return self._ready

    def _input(self, content: bytes | None) -> int:
        if content is None:
            return os.open(os.devnull, os.O_RDONLY)
        with tempfile.TemporaryFile(dir=self.spec.tmp) as file:
            file.write(content)
            file.seek(0)
            return os.dup(file.fileno())


@contextmanager
def _making() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and error.filename:
            raise
        raise MurError("E-RUN-014", f"the job's sandbox could not be made: {error}") from None
