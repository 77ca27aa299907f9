"""What a job may use, and how much of it: a manifest's `capabilities`, and a call's `grants`."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from mur_mcp.config import hosts
from mur_mcp.config.secrets import SecretList
from mur_mcp.config.units import Count, Duration, Size
from mur_mcp.config.yaml_file import Bounds, Section
from mur_mcp.errors import MurError, quoted

GrantKind = Literal["read", "write", "env"]
GRANT_KINDS: tuple[GrantKind, ...] = ("read", "write", "env")
MIB, GIB = 1 << 20, 1 << 30
SHELLS = ("bash", "sh", "zsh", "fish", "dash", "ksh")
_WILDCARD = re.compile(r"[*?[\\]")
_MOST_SEARCHED, _MOST_MATCHES = 1_000_000, 2_000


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


def _enforceable(entry: str) -> str:
    from pathspec import GitIgnoreSpec

    path = os.path.expanduser(entry.removeprefix("!"))
    try:
        matches_nothing = GitIgnoreSpec.from_lines([path]).patterns[0].include is None
    except (ValueError, IndexError, re.error):
        matches_nothing = True
    problems = {
        "is not a pattern as in .gitignore": matches_nothing or re.search(r"[\0\n]|\[[^]]*$", path),
        "names the home folder of an unknown user": path.startswith("~"),
        "holds a variable or braces, which are not expanded; list each path": re.search(r"^\$|\$?{.*}", path),
        "holds '..'; give the whole path": ".." in path.split("/")
        and (_WILDCARD.search(path) or path[0] != "/"),
        "lies in /proc, which cannot be closed in part": re.match("/+proc(/|$)", path),
        "would need a search of the whole machine; begin it with a folder": re.match(r"/+[^/]*[*?[]", path),
    }
    if problem := next((problem for problem, found in problems.items() if found), None):
        raise ValueError(f"{quoted(entry)} {problem}")
    return entry


class DenyList:
    """The entries of `filesystem.deny`, as they hold for one project.

    An entry that starts with / or ~ is a place on this machine. Any other is a line of a .gitignore at the
    top of the project. Links are followed up to the first wildcard.
    """

    def __init__(self, entries: Iterable[str], project: Path | None) -> None:
        # The entries that name one path outright. They hold whether or not it exists, and no `!` lifts them.
        self.paths: list[str] = []
        # The folders in which patterns can match, and the patterns as they would stand in /.gitignore.
        self.roots: list[str] = []
        lines = []
        for entry in entries:
            sign, path = "!" * entry.startswith("!"), os.path.expanduser(entry.removeprefix("!"))
            if path.startswith("/"):
                wildcard = _WILDCARD.search(path)
                if not sign and (not wildcard or os.path.lexists(path)):
                    self.paths.append(os.path.realpath(path))
                    continue
                root = (
                    path[: wildcard.start() if wildcard else None]
                    .rstrip("/" * (not wildcard))
                    .rpartition("/")[0]
                )
                root, pattern = os.path.realpath(root or "/"), path[len(root) + 1 :]
            elif project:
                root, pattern = (
                    str(project),
                    path.removeprefix("./") if "/" in path.rstrip("/") else f"**/{path}",
                )
            else:
                continue
            self.roots += [] if sign or root in self.roots else [root]
            lines.append(sign + _WILDCARD.sub(r"\\\g<0>", root.rstrip("/")) + f"/{pattern}")
        if self.roots:
            from pathspec import GitIgnoreSpec

            self._patterns = GitIgnoreSpec.from_lines(lines)

    def __bool__(self) -> bool:
        return bool(self.paths or self.roots)

    def closes(self, path: str, is_folder: bool) -> bool:
        """Whether this absolute path is denied, or lies in a folder that is."""
        if any(f"{path}/".startswith(f"{denied.rstrip('/')}/") for denied in self.paths):
            return True
        above = (f"{path[:end]}/" for end, char in enumerate(path) if char == "/" and end)
        return bool(self.roots) and any(map(self._patterns.match_file, (*above, path + "/" * is_folder)))

    def search(self, folders: Iterable[str]) -> list[str]:
        """The real paths of all that the patterns match in these folders now."""
        found = []
        for count, (path, matched) in enumerate(self._walk(list(folders))):
            found += [os.path.realpath(path)] if matched else []
            if count > _MOST_SEARCHED or len(found) > _MOST_MATCHES:
                what = f"filesystem.deny matches over {_MOST_MATCHES} paths, or among over {_MOST_SEARCHED}"
                raise MurError("E-CAP-002", what, "deny whole folders, or begin each pattern with a folder")
        return found

    def _walk(self, pending: list[str]) -> Iterator[tuple[str, bool]]:
        while pending:
            folder = pending.pop()
            try:
                if not os.access(folder, os.R_OK | os.X_OK):
                    # It cannot be searched, yet a job may get through to a match, or open it with chmod.
                    yield folder, os.access(folder, os.X_OK) or os.stat(folder).st_uid == os.geteuid()
                    continue
                entries = list(os.scandir(folder))
            except PermissionError:
                # Either a security module refuses the listing, or a folder above it is closed.
                if os.path.lexists(folder):
                    yield folder, os.access(folder, os.X_OK)
                else:
                    pending.append(os.path.dirname(folder))
                continue
            except OSError:
                continue
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                yield entry.path, (matched := self._patterns.match_file(entry.path + "/" * is_folder))
                pending += [entry.path] if is_folder and not matched else []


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
    deny: tuple[Annotated[str, AfterValidator(_enforceable)], ...] = ()

    def denied(self, project: Path | None) -> DenyList:
        return DenyList(self.deny, project)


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
    secrets: SecretList = ()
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
            "secrets": tuple(secret for secret in self.secrets if secret in outer.secrets),
            "env": Allowed(allow=tuple(name for name in self.env.allow if name in outer.env.allow)),
        }
        return self.model_copy(update=both)


class Grants(BaseModel):
    """What one call opens to its jobs, beyond their capsule and their project: paths, and variables."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    env: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.read or self.write or self.env)

    @classmethod
    def of(cls, pairs: Iterable[tuple[GrantKind, str]]) -> "Grants":
        unique = list(dict.fromkeys(pairs))
        return cls(**{kind: tuple(value for its, value in unique if its == kind) for kind in GRANT_KINDS})

    def pairs(self) -> list[tuple[GrantKind, str]]:
        return [(kind, value) for kind in GRANT_KINDS for value in getattr(self, kind)]
