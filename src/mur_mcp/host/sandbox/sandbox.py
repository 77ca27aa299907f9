"""One capsule's confinement within a job: what its processes and its file tools may touch."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import anyio

from mur_mcp.config.capabilities import Capabilities, Network, Resources
from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.host.process import evidence
from mur_mcp.host.process.process import Process
from mur_mcp.host.process.rlimits import rlimits
from mur_mcp.host.process.tree import ProcessTree
from mur_mcp.host.sandbox import landlock_rules as landlock
from mur_mcp.host.sandbox.environment import environment, granted_variables
from mur_mcp.host.sandbox.files import Mode, open_confined
from mur_mcp.host.sandbox.policy import PathPolicy, scoped_folder
from mur_mcp.host.sandbox.protection import Protection, socket_filter
from mur_mcp.host.sandbox.spec import SandboxSpec


@dataclass(frozen=True)
class Surroundings:
    """What the host gives a job's sandboxes."""

    processes: ProcessTree
    mur_home: str
    cache: Path
    git_config: Path
    # The tmp folder, by a path short enough to hold a Unix socket.
    tmp: str
    warnings: list[str]
    variables: dict[str, str]


class Sandbox:
    def __init__(self, spec: SandboxSpec, around: Surroundings, outer: "Sandbox | None" = None) -> None:
        self.spec, self._around = spec, around
        self.cwd = scoped_folder(spec)
        self.warnings = around.warnings
        self._paths = PathPolicy(spec, self.cwd, around.mur_home, around.cache, around.git_config)
        self._layers: list[Sandbox] = [*(outer._layers if outer else ()), self]

    @property
    def effective_grants(self) -> dict[str, Any]:
        return Protection(self.spec.capabilities, self.spec.starts_processes).describe(
            self._around.processes.scope
        )

    def narrowed(self, capabilities: Capabilities, *, read: tuple[Path, ...] = ()) -> "Sandbox":
        """Has only what both it and this one are granted, and shares this one's cgroup."""
        outer = self.spec.capabilities
        sockets = min(
            outer.network.unix_sockets, capabilities.network.unix_sockets, key=[False, "own", True].index
        )
        allow = capabilities.network.allow if outer.network.open else ()
        shell = {
            "baseline_env": tuple(set(capabilities.shell.baseline_env) & set(outer.shell.baseline_env)),
            "strip_env": capabilities.shell.strip_env + outer.shell.strip_env,
        }
        both = {
            "network": Network(allow=allow, unix_sockets=sockets),
            "resources": _tighter(outer.resources, capabilities.resources),
            "shell": capabilities.shell.model_copy(update=shell),
            "env": outer.env.model_copy(
                update={"allow": tuple(set(outer.env.allow) & set(capabilities.env.allow))}
            ),
        }
        spec = replace(
            self.spec,
            capabilities=capabilities.model_copy(update=both),
            work=self.cwd,
            read=self.spec.read + read,
        )
        return Sandbox(spec, self._around, self)

    async def spawn(
        self, argv: Sequence[str], *, stdin: bytes | None = None, split_stderr: bool = False
    ) -> Process:
        if any("\0" in word for word in argv):
            raise MurError("E-ARG-001", "the command holds a NUL character", "remove it")
        processes, grants, env = self._around.processes, self.spec.capabilities, self._environment
        program = _find(argv[0], env.get("PATH"))
        await processes.prepare()
        processes.require_open()
        if scope := processes.scope:
            limits = rlimits(grants.resources, scoped=True)
        else:
            limits = await anyio.to_thread.run_sync(lambda: rlimits(grants.resources, scoped=False))
        joins = scope.joins if scope else []
        launch = (
            [program, *argv],
            env,
            str(self.cwd),
            joins,
            list(limits.items()),
            socket_filter(grants.network),
        )
        rulesets = (
            [each for layer in self._layers for each in layer._paths.rulesets()] if landlock.abi() else []
        )
        return processes.start(launch, grants.resources, self._input(stdin), split_stderr, rulesets)

    def open_file(self, path: str, mode: Mode) -> BinaryIO:
        return open_confined(self.cwd, path, mode, self._rights)

    def whole_folder_is_writable(self) -> bool:
        """For a WebAssembly guest, which gets a folder whole or not at all."""
        if os.path.realpath(self.cwd) != str(self.cwd):
            raise MurError("E-CAP-002", f"{self.cwd} now leads elsewhere, through a symbolic link")
        rights = {
            path: self._rights(path)
            for layer in self._layers
            for path in layer._paths.decided_within(str(self.cwd))
        }
        if closed := [path for path, granted in rights.items() if not granted & landlock.READ_FILE]:
            raise Refusal(
                f"a component cannot be kept out of {closed[0]}, in its folder", "give it another folder"
            )
        return all(granted & ~landlock.READ for granted in rights.values())

    def granted_variables(self) -> dict[str, str]:
        return granted_variables(self.spec, self.spec.capabilities.env.allow)

    def denial_hint(self, output: str) -> str | None:
        return evidence.denial_hint(output, self.spec.capabilities) if landlock.abi() else None

    def close_to_processes(self) -> None:
        self._around.processes.close_to_processes()

    @cached_property
    def _environment(self) -> dict[str, str]:
        around = self._around
        return environment(around.variables, self.spec, self.cwd, around.tmp, around.cache, around.git_config)

    def _rights(self, path: str) -> int:
        rights = -1
        for layer in self._layers:
            rights &= layer._paths.rights(path)
        return rights

    def _input(self, content: bytes | None) -> int:
        if content is None:
            return os.open(os.devnull, os.O_RDONLY)
        with tempfile.TemporaryFile(dir=self.spec.tmp) as file:
            file.write(content)
            file.seek(0)
            return os.dup(file.fileno())


_FOUND: dict[tuple[str, str | None], str] = {}


def _find(program: str, path: str | None) -> str:
    known = _FOUND.get((program, path))
    if not (known and os.access(known, os.X_OK)):
        if not (known := shutil.which(program, path=path)):
            raise MurError("E-RUN-006", f"the program {quoted(program)} was not found")
        _FOUND[program, path] = known = os.path.abspath(known)
    return known


def _tighter(first: Resources, second: Resources) -> Resources:
    least = {name: min(filter(None, (value, getattr(second, name))), default=None) for name, value in first}
    return first.model_copy(update=least)
