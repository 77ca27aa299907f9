"""The `capabilities` block of a manifest: what a capsule may use, and how much of it."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from mur_mcp.config import hosts
from mur_mcp.config.section import Bounds, Section
from mur_mcp.config.units import Count, Duration, Size
from mur_mcp.errors import quoted

MIB, GIB = 1 << 20, 1 << 30
SHELLS = ("bash", "sh", "zsh", "fish", "dash", "ksh")


def _relative(path: str) -> str:
    parsed = PurePosixPath(path)
    if parsed.is_absolute() or ".." in parsed.parts or "\0" in path:
        raise ValueError(f"{quoted(path)} must be a relative path without '..'")
    return str(parsed)


def _absolute(path: str) -> str:
    if not path.startswith(("/", "~")) or "\0" in path:
        raise ValueError(f"{quoted(path)} must start with / or ~")
    return path


def _bare_name(name: str) -> str:
    if not name or "/" in name or name.split() != [name]:
        raise ValueError(f"{quoted(name)} must be a bare program name")
    return name


def _whole_folder_if_true(value: Any) -> Any:
    return {"true": (".",), "yes": (".",), "false": (), "no": ()}.get(str(value).lower(), value)


RelativePath = Annotated[str, AfterValidator(_relative)]
HostPath = Annotated[str, AfterValidator(_absolute)]


class ComponentLimits(Bounds):
    """`limits`: the bounds on one WebAssembly call."""

    memory_bytes: Size = 512 * MIB
    table_elements: Count = 100_000
    instances: Count = 1_000
    deadline_seconds: Duration = 600


class Resources(Bounds):
    """`resources`: the bounds on a job's processes and folders."""

    max_open_files: Count = 1024
    max_file_size_bytes: Size = 4 * GIB
    cpu_seconds: Count | None = None
    memory_bytes: Size | None = None
    max_processes: Count = 128
    cgroup_memory_bytes: Size = 4 * GIB
    cgroup_pids_max: Count = 256
    cgroup_cpu_percent: Count | None = None
    cgroup_io_bytes_per_sec: Size = 100 * MIB
    workdir_max_bytes: Size = 10 * GIB


class Shell(Section):
    """`shell`: the programs that may be started, and their variables."""

    unimplemented = frozenset({"interpreter_runtime", "staged_runtime"})

    allow: tuple[Annotated[str, AfterValidator(_bare_name)], ...] = ()
    strip_env: tuple[str, ...] = ()
    baseline_env: tuple[str, ...] = ()


class Allowed(Section):
    """A block that is only an `allow` list."""

    allow: tuple[str, ...] = ()


class Network(Section):
    """`network`: the hosts and sockets within reach."""

    allow: tuple[Annotated[str, AfterValidator(hosts.checked)], ...] = ()
    # `own` asks only for the job's own sockets, even on a kernel that then cannot keep it from the host's.
    unix_sockets: Annotated[bool | Literal["own"], Field(union_mode="left_to_right")] = False

    @property
    def open(self) -> bool:
        return "*" in self.allow

    def within(self, outer: "Network") -> "Network":
        sockets = min(outer.unix_sockets, self.unix_sockets, key=[False, "own", True].index)
        return Network(allow=hosts.common(self.allow, outer.allow), unix_sockets=sockets)

    def permits(self, url: str) -> bool:
        return hosts.permits_url(self.allow, url)


class Filesystem(Section):
    """`filesystem`: the paths that are granted or closed."""

    scope: RelativePath | None = None
    # Parts of the work folder that may not be written; "." is all of it.
    read_only: Annotated[tuple[RelativePath, ...], BeforeValidator(_whole_folder_if_true)] = ()
    workdir_exec: bool = True
    # Host paths beyond the defaults; `deny` wins over everything.
    read: tuple[HostPath, ...] = ()
    write: tuple[HostPath, ...] = ()
    deny: tuple[HostPath, ...] = ()


class Install(Section):
    """`install`: Murmur's grant to install artifacts."""

    unimplemented = frozenset({"skill", "tool", "from"})

    tool: tuple[str, ...] = ()


class Capabilities(Section):
    """All that a capsule is granted."""

    unimplemented = frozenset({"peer_fetch", "plan", "harness", "state", "conversation"})

    limits: ComponentLimits = Field(default_factory=ComponentLimits)
    resources: Resources = Field(default_factory=Resources)
    shell: Shell = Field(default_factory=Shell)
    spawn: Allowed = Field(default_factory=Allowed)
    network: Network = Field(default_factory=Network)
    filesystem: Filesystem = Field(default_factory=Filesystem)
    env: Allowed = Field(default_factory=Allowed)
    install: Install = Field(default_factory=Install)
    containment: Literal["advisory", "scoped", "sealed"] | None = None

    def within(self, outer: "Capabilities") -> "Capabilities":
        """Its network, resources and variables, cut down to what `outer` has too."""
        shell = {
            "baseline_env": tuple(
                name for name in self.shell.baseline_env if name in outer.shell.baseline_env
            ),
            "strip_env": self.shell.strip_env + outer.shell.strip_env,
        }
        least = {
            name: min(filter(None, (value, getattr(self.resources, name))), default=None)
            for name, value in outer.resources
        }
        both = {
            "network": self.network.within(outer.network),
            "resources": outer.resources.model_copy(update=least),
            "shell": self.shell.model_copy(update=shell),
            "env": Allowed(allow=tuple(name for name in self.env.allow if name in outer.env.allow)),
        }
        return self.model_copy(update=both)
