"""What a sandbox is asked to be, and the paths that it may then touch, in terms for every back end."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.grants import Grants
from mur_mcp.errors import MurError
from mur_mcp.sandbox.defaults import Defaults

NONE, LIST, READ_FILES, EXECUTE, CHANGE = 0, 1, 2, 4, 8
READ = LIST | READ_FILES | EXECUTE
WRITE = READ | CHANGE
# What may be done at each path. The longest matching path decides.
Rules = dict[str, int]

# Whoever listens in these starts processes outside the job's cgroup, so no grant opens their sockets.
SERVICE_MANAGERS = ("/run/systemd", "/run/dbus", "/run/user")
# Holds each job's $TMPDIR where the back end cannot mount one at a short path.
SHORT_TMP = f"{os.path.realpath('/var/tmp')}/mur-{os.getuid()}"


@dataclass(frozen=True)
class ReadOnly:
    """The job may read `at`, and may not change it even where it lies in a writable folder."""

    at: Path


@dataclass(frozen=True)
class Writable:
    """The job may read and change `at`."""

    at: Path


@dataclass(frozen=True)
class Closed:
    """The job may do nothing at `at`, but for the paths within it that other mounts open."""

    at: Path


@dataclass(frozen=True)
class Bind:
    """The job finds the host's folder `source` at `at`. It needs a back end that `can_remap`."""

    at: Path
    source: Path


@dataclass(frozen=True)
class Overlay:
    """As `Bind`, but writes go to `upper`, and `source` is spared. The kernel also takes `upper`.work."""

    at: Path
    source: Path
    upper: Path


@dataclass(frozen=True)
class GitGuard:
    """Keeps a job's changes to the hooks and config of the git folder `at` in the folder `private`.

    That has a copy of the hooks, with the config as `.config`; `private`.before is the config as it was.
    Jobs may share one. Where the back end cannot remap, or `at` is unusual, it is never made.
    """

    at: Path
    private: Path


# Paths are absolute and free of links. The longest `at` decides, and of equal ones the last.
Mount = ReadOnly | Writable | Closed | Bind | Overlay | GitGuard


View = Bind | Overlay
_MOUNT_ACCESS = {Closed: NONE, ReadOnly: READ, Writable: WRITE}


@dataclass(frozen=True)
class SandboxSpec:
    """A capsule's grants, with the folders and settings of one job."""

    # The capsule's. Package caches are kept under it, so that one capsule cannot poison another's.
    name: str
    capabilities: Capabilities
    work: Path
    home: Path
    tmp: Path
    # Takes the writes to /tmp and /var/tmp. Jobs may share one.
    tmp_layer: Path
    starts_processes: bool = True
    env: Mapping[str, str] = field(default_factory=dict)
    # Variables that hold a model's key; no grant passes them.
    withheld: frozenset[str] = frozenset()
    # Seconds between SIGTERM and SIGKILL.
    stop_grace: float = 3
    # Jobs with the same key share a private loopback.
    loopback: str | None = None
    mounts: tuple[Mount, ...] = ()
    # The top of the user's own folder that the job works on, in place or in a copy. None for a scratch job.
    project: Path | None = None
    # Where the job finds its copy of `project`, if it has one. That is `project` itself under a `Bind`.
    copy: Path | None = None
    # What the call opened, beyond the capsule's own grants.
    grants: Grants = field(default_factory=Grants)
    # A command job's line.
    command: str = ""
    # Stands for the server's variables, when a run is repeated by another process.
    environ: Mapping[str, str] | None = None
    # Ports on a private loopback, each with the port on the host's to which it leads.
    forwards: tuple[tuple[int, int], ...] = ()

    @property
    def views(self) -> list[View]:
        """The mounts that show a job other files than the host has at a path."""
        return [mount for mount in self.mounts if isinstance(mount, View)]


@dataclass(frozen=True)
class Aftermath:
    """What a job's processes used and left, known once they are gone."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    # Processes that were still running when the job's commands had ended.
    killed_leftovers: int = 0
    denied_hosts: tuple[str, ...] = ()
    wrote_tmp: bool = False


class Policy:
    """One sandbox's paths and network, worked out once from its spec and the machine's defaults.

    Mounts outrank the capsule's grants, which outrank the defaults; `deny` beats all. With `outer`, it allows
    only what that policy does too. With patterns in `deny`, making one searches the disk.
    """

    def __init__(
        self, spec: SandboxSpec, mur_home: Path, defaults: Defaults, outer: "Policy | None" = None
    ) -> None:
        self.spec, self.defaults, self.home = spec, defaults, defaults.home
        self.network, self.cwd = spec.capabilities.network, _scoped_folder(spec)
        self.sealed: bool = spec.capabilities.containment == "sealed" or bool(outer and outer.sealed)
        # The folders that hold every job's state. Only a mount opens a part of them.
        self.private = (str(mur_home), SHORT_TMP)
        self.cache = mur_home / "mcp/caches" / spec.name
        if spec.starts_processes:
            os.makedirs(self.cache, exist_ok=True)
        files, given = spec.capabilities.filesystem, self._given()
        granted = dict.fromkeys(real(files.read), READ) | dict.fromkeys(real(files.write), WRITE)
        self.denied: tuple[str, ...] = (*self._denied(), *(outer.denied if outer else ()))
        rules = self._combined(granted, given)
        for path in self.denied:
            rules = {other: access for other, access in rules.items() if not inside(other, path)} | {
                path: NONE
            }
        if outer:
            rules = {path: access_at(rules, path) & outer.access(path) for path in rules | outer.rules}
        self.rules: Rules = rules
        # What a job finds in its home folder: the user's entries by their real paths, and cleaned settings.
        self.home_entries: dict[str, str] = {}
        self.home_files: dict[str, str] = {}
        # The settings files from which a secret was taken.
        self.redacted: list[str] = []
        self._fill_home(granted, given)

    def narrowed(self, spec: SandboxSpec) -> "Policy":
        return Policy(spec, Path(self.private[0]), self.defaults, self)

    def access(self, path: str) -> int:
        return access_at(self.rules, path)

    def is_private(self, path: str) -> bool:
        return inside(path, self.private[0]) or inside(path, self.private[1])

    def _given(self) -> Rules:
        """The job's own paths. Links among these are never followed: a job may have planted one."""
        spec, files, cwd = self.spec, self.spec.capabilities.filesystem, str(self.cwd)
        write = WRITE if files.workdir_exec else WRITE & ~EXECUTE
        given = {
            str(each.at): _MOUNT_ACCESS[type(each)] for each in spec.mounts if type(each) in _MOUNT_ACCESS
        }
        given |= {str(spec.work): NONE} | dict.fromkeys(
            map(str, (self.cache, spec.home, spec.tmp, cwd)), write
        )
        for path in real(spec.work / part for part in files.read_only):
            if inside(path, str(spec.work)) or inside(cwd, path):
                given[cwd if inside(cwd, path) else path] = READ & write
        for at in (str(view.at) for view in spec.views):
            if not any(inside(at, path) for path in given):
                given[at] = READ if "." in files.read_only or files.scope else write
        return given

    def _combined(self, granted: Rules, given: Rules) -> Rules:
        defaults = self.defaults
        if self.sealed:
            rules = {"/": NONE} | dict.fromkeys(defaults.sealed_system, READ)
        else:
            rules = {"/": READ} | {f"{self.home}/{name}": NONE for name in defaults.names if name[0] == "."}
        rules |= (
            dict.fromkeys(defaults.readable, READ) | {"/dev": LIST} | dict.fromkeys(defaults.devices, WRITE)
        )
        rules |= dict.fromkeys(defaults.logins, NONE) | dict.fromkeys(defaults.system_secrets, LIST)
        rules = {path: access for path, access in (rules | granted).items() if not self.is_private(path)}
        # A grant for reading must not take writing away, nor a default open what a mount has closed.
        writable = {path: access for path, access in (rules | given).items() if access & CHANGE}
        mounted = {"/": READ} | given
        for path, access in rules.items():
            if path not in granted and not access_at(mounted, path):
                rules[path] = NONE
            elif access == READ:
                rules[path] |= access_at(writable, path)
        return rules | dict.fromkeys(self.private, NONE) | given

    def _denied(self) -> list[str]:
        """What `deny` closes now. What it closes in a project, it closes in the job's copy too."""
        spec = self.spec
        entries = spec.capabilities.filesystem.denied(spec.project or spec.work)
        paths = entries.paths + entries.search(entries.roots) if entries else []
        if not (spec.project and spec.copy):
            return paths
        project, copy = str(spec.project), str(spec.copy)
        copied = [copy + path[len(project) :] for path in paths if inside(path, project)]
        # The host makes nothing in a copy, so a path that is absent there needs no guard.
        present = [path for path in copied if any(map(os.path.lexists, on_disk(spec.views, path)))]
        return [path for path in paths if not inside(path, copy)] + present

    def _fill_home(self, granted: Rules, given: Rules) -> None:
        grants, defaults, home = self.spec.capabilities, self.defaults, self.home

        def readable(path: str) -> bool:
            return not self.is_private(path) and bool(self.access(path) & READ_FILES)

        named = [*map(os.path.expanduser, grants.filesystem.read + grants.filesystem.write), *given]
        names = [
            path[len(home) + 1 :]
            for path in named
            if inside(parent_of(path), home) and not self.is_private(path)
        ]
        entries = defaults.home_entries | {
            name.rstrip("/"): os.path.realpath(f"{home}/{name}") for name in names
        }
        for name, copy in defaults.settings.copies.items():
            source = os.path.realpath(copy.source)
            if access_at(granted, source) and readable(source):
                entries[name] = source
            elif not any(inside(source, path) for path in self.denied):
                entries.pop(name, None)
                self.home_files[name] = _with_variables(copy.text, grants.env.allow)
                self.redacted += [copy.source.replace(f"{home}/", "~/", 1)] * copy.lost_secret
        self.home_entries = {name: path for name, path in sorted(entries.items()) if readable(path)}


def _with_variables(text: str, granted: tuple[str, ...]) -> str:
    """Drops the lines that take a token from a variable which the job lacks: they would send nonsense."""
    return re.sub(r"(?m)^.*_\w+=.*\$\{(\w+)\}.*\n", lambda line: line[0] * (line[1] in granted), text)


def _scoped_folder(spec: SandboxSpec) -> Path:
    scope = spec.capabilities.filesystem.scope
    if not scope:
        return spec.work
    folder = Path(os.path.realpath(spec.work / scope))
    if not folder.is_relative_to(spec.work):
        raise MurError("E-CAP-002", f"filesystem.scope leads out of the work folder, to {folder}")
    if not any(os.path.isdir(place) for place in on_disk(spec.views, str(folder))):
        os.makedirs(on_disk(spec.views, str(folder))[0], exist_ok=True)
    return folder


def on_disk(views: Sequence[View], path: str) -> list[str]:
    """Where what the job sees at `path` is stored, with the place that takes its writes first."""
    for view in reversed(views):
        if inside(path, str(view.at)):
            tops = (view.upper, view.source) if isinstance(view, Overlay) else (view.source,)
            return [f"{top}{path[len(str(view.at)) :]}" for top in tops]
    return [path]


def inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parent_of(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def access_at(rules: Mapping[str, int], path: str) -> int:
    while path not in rules and path != "/":
        path = parent_of(path)
    return rules.get(path, NONE)


def real(paths: Iterable[str | Path]) -> list[str]:
    return [os.path.realpath(os.path.expanduser(path)) for path in paths]


def entries_of(path: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(path))
    except OSError:
        return []


def tmp_layer_files(layer: Path, folder: str = "/tmp") -> Path:
    """Where the files lie that jobs wrote to /tmp, or to /var/tmp."""
    return layer / folder[1:].replace("/", "-")
