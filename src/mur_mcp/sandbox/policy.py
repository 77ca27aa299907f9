"""What a sandbox is asked to be, and the paths that it may then touch, in terms for every back end."""

import hashlib
import os
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from mur_mcp.config.capabilities import Capabilities, Grants
from mur_mcp.errors import MurError
from mur_mcp.files import real
from mur_mcp.sandbox.defaults import Defaults, way_to

NONE, LIST, READ_FILES, EXECUTE, CHANGE = 0, 1, 2, 4, 8
READ = LIST | READ_FILES | EXECUTE
WRITE = READ | CHANGE
# What may be done at each path. The longest matching path decides.
Rules = dict[str, int]

# Whoever listens in these starts processes outside the job's cgroup, so no grant opens their sockets.
SERVICE_MANAGERS = ("/run/systemd", "/run/dbus", "/run/user")
# Holds each job's $TMPDIR where the back end cannot mount one at a short path.
SHORT_TMP = f"{os.path.realpath('/var/tmp')}/mur-{os.getuid()}"
TMP_FOLDERS = ("/tmp", "/var/tmp")
# Tools keep their state under these names in the home folder, as they do under dot-names.
_TOOLS_FOLDERS = ("go", "Library")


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
    Jobs may share one. Where the back end cannot remap it is never made. `private`.open says that some job
    had the real ones, since `at` was unusual or was to be removed.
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

    # The capsule's.
    name: str
    capabilities: Capabilities
    work: Path
    # `home` and `tmp_layer` take the writes to ~ and to /tmp of a job that keeps them from its project's.
    home: Path
    tmp: Path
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
    # Whether its home and /tmp start without what the project's jobs have left there.
    fresh_home: bool = False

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
    # If it wrote in /tmp or /var/tmp: the host's folder for /tmp, and the first files with their host paths.
    tmp_folder: Path | None = None
    tmp_files: Mapping[str, str] = field(default_factory=dict)
    # Names the plain files that were made in ~ while it ran. They may be another job's, unless it is its own.
    astray: MurError | None = None
    astray_is_own: bool = False


@dataclass(frozen=True, eq=False)
class Reach:
    """What a job has beyond its own folders. Jobs that were granted the same get the same object."""

    rules: Rules
    # By path in the home folder: the user's entries that a job finds there, and the cleaned settings.
    home_entries: dict[str, str]
    home_files: dict[str, str]
    # The same for a job without grants, as the project's lasting home has them.
    usual_entries: tuple[str, ...]
    usual_files: dict[str, str]
    # Whether the lasting home shows this job all that it is to see there, and no more.
    is_usual: bool
    # The settings files from which a secret was taken.
    redacted: tuple[str, ...]
    # The paths that do not come from the defaults.
    named: tuple[str, ...]


@dataclass(frozen=True)
class HomePlan:
    """Where a job's $HOME and /tmp are."""

    # The project's lasting folder, and the folders that take this job's writes to ~ and to /tmp.
    lasting: str
    folder: str
    tmp_layer: Path
    # Whether it starts without what is in the lasting folder, and whether it leaves that unchanged.
    fresh: bool
    apart: bool
    # Whether the job finds its home at the path of the user's.
    mounted: bool
    # Whether its home takes no new names, so that a command which names a plain one fails.
    frozen: bool
    # The names that it was granted to make in the user's home folder. They are moved there as it ends.
    delivered: tuple[str, ...]


class Policy:
    """One sandbox's paths and network, worked out once from its spec and the machine's defaults.

    All is closed that nothing opens. Mounts outrank grants, which outrank the defaults; `deny` beats all.
    With `outer`, it allows only what that does too. With patterns in `deny`, making one searches the disk.
    """

    def __init__(
        self,
        spec: SandboxSpec,
        mur_home: Path,
        defaults: Defaults,
        remaps: bool,
        outer: "Policy | None" = None,
    ) -> None:
        self.spec, self.defaults, self.home, self.remaps = spec, defaults, defaults.home, remaps
        self.network, self.cwd = spec.capabilities.network, _scoped_folder(spec)
        self.sealed: bool = spec.capabilities.containment == "sealed" or bool(outer and outer.sealed)
        # The folders that hold every job's state. Only a mount opens a part of them.
        self.private = (str(mur_home), SHORT_TMP)
        self._write = WRITE if spec.capabilities.filesystem.workdir_exec else WRITE & ~EXECUTE
        given, granted = self._given(), self._granted()
        own = {path: access for path, access in given.items() if self.is_private(path)}
        opened = [path for path, access in (granted | given).items() if access and path not in own]
        self.denied: tuple[str, ...] = (*self._denied(opened), *(outer.denied if outer else ()))
        self.reach: Reach = _reach(
            defaults,
            self.private,
            self.sealed,
            tuple(granted.items()),
            tuple(rule for rule in given.items() if rule[0] not in own),
            self.denied,
            spec.capabilities.env.allow + spec.grants.env,
            outer.reach if outer else None,
        )
        self.home_plan: HomePlan = outer.home_plan if outer else self._plan_home(granted)
        own = _denying(dict.fromkeys(self.private, NONE) | self._home_rules() | own, self.denied)
        own = {path: access for path, access in own.items() if self.is_private(path)}
        self.own: Rules = _common(own, outer.own) if outer else own
        self.rules = self.reach.rules | self.own

    def narrowed(self, spec: SandboxSpec) -> "Policy":
        return Policy(spec, Path(self.private[0]), self.defaults, self.remaps, self)

    def access(self, path: str) -> int:
        return access_at(self.rules, path)

    def is_private(self, path: str) -> bool:
        return inside(path, self.private[0]) or inside(path, self.private[1])

    @property
    def shared_key(self) -> Hashable:
        """Equal for jobs to which `reach.rules` means the same files: one that was replaced is another."""
        return self.reach, *map(inode, self.reach.named)

    def _given(self) -> Rules:
        """The job's own paths. Links among these are never followed: a job may have planted one."""
        spec, files, cwd, write = self.spec, self.spec.capabilities.filesystem, str(self.cwd), self._write
        given = {
            str(each.at): _MOUNT_ACCESS[type(each)] for each in spec.mounts if type(each) in _MOUNT_ACCESS
        }
        given |= {str(spec.work): NONE, str(spec.tmp): write} | {cwd: write}
        for path in (os.path.realpath(spec.work / part) for part in files.read_only):
            if inside(path, str(spec.work)) or inside(cwd, path):
                given[cwd if inside(cwd, path) else path] = READ & write
        for at in (str(view.at) for view in spec.views):
            if not any(inside(at, path) for path in given):
                given[at] = READ if "." in files.read_only or files.scope else write
        return given

    def _granted(self) -> Rules:
        """What the capsule and the call name, with the links that lead there, and the rest of the project."""
        spec, files, granted = self.spec, self.spec.capabilities.filesystem, Rules()
        # A repository that is the home folder is no project to read whole.
        if (
            spec.project
            and spec.project != spec.work
            and not (spec.copy or inside(self.home, str(spec.project)))
        ):
            granted[str(spec.project)] = READ
        for paths, access in (
            (files.read + spec.grants.read, READ),
            (files.write + spec.grants.write, WRITE),
        ):
            for way in filter(None, (way_to(os.path.expanduser(path)) for path in paths)):
                granted |= dict.fromkeys(way[:-1], READ) | {way[-1]: access}
        return granted

    def _denied(self, opened: list[str]) -> list[str]:
        """What `deny` closes now. What it closes in a project, it closes in the job's copy too."""
        spec = self.spec
        entries = spec.capabilities.filesystem.denied(spec.project or spec.work)
        paths = list(entries.paths)
        if entries.roots:
            # What is closed anyway is not searched.
            opened = [*opened, *self.defaults.readable(), str(spec.project or spec.work)]
            pairs = [(root, path) for root in entries.roots for path in opened]
            tops = {max(pair, key=len) for pair in pairs if inside(*pair) or inside(*pair[::-1])}
            paths += sorted(
                entries.search(
                    top for top in tops if not any(inside(parent_of(top), other) for other in tops)
                )
            )
            paths += sorted(top for top in tops if entries.closes(top, os.path.isdir(top)))
        if not (spec.project and spec.copy):
            return paths
        project, copy = str(spec.project), str(spec.copy)
        copied = [copy + path[len(project) :] for path in paths if inside(path, project)]
        # The host makes nothing in a copy, so a path that is absent there needs no guard.
        present = [path for path in copied if any(map(os.path.lexists, on_disk(spec.views, path)))]
        return [path for path in paths if not inside(path, copy)] + present

    def _plan_home(self, granted: Rules) -> "HomePlan":
        spec, home, rules = self.spec, self.home, self.reach.rules
        lasting = str(lasting_folder(self.private[0], spec.project))
        fresh = spec.fresh_home or self.sealed or not spec.starts_processes
        apart = fresh or bool(spec.copy) or "." in spec.capabilities.filesystem.read_only
        # Where the user's home folder itself may be written, a folder on top would take what is meant for it.
        mounted = self.remaps and home != "/" and os.path.isdir(home) and not access_at(rules, home) & CHANGE
        wanted = (path for path in granted if parent_of(path) == home and rules.get(path, NONE) & CHANGE)
        delivered = tuple(os.path.basename(path) for path in wanted if not os.path.lexists(path))
        frozen = not delivered and self._names_a_closed_file()
        shares = self.reach.is_usual and not (apart or frozen or delivered) and mounted == self.remaps
        folder = f"{lasting}/home" if shares else str(spec.home)
        layer = spec.tmp_layer if apart else Path(lasting)
        return HomePlan(lasting, folder, layer, fresh, apart, mounted, frozen, delivered)

    def _names_a_closed_file(self) -> bool:
        """Whether the command may write a file in ~ that the user would look for in their own home folder."""
        home = rf"~|\$HOME|\$\{{HOME}}|{re.escape(self.home)}"
        named = rf"""(>\s*|[\s=]|^)["']?(?:{home})"?/["']?([^/\s"';|&<>()`]+)"""
        for before, name in re.findall(named, self.spec.command):
            path = f"{self.home}/{name}"
            if is_tools(name):
                meant = before.startswith(">") and os.path.isfile(path) and name not in self.reach.home_files
            else:
                meant = not os.path.isdir(path)
            if meant and not access_at(self.reach.rules, path) & CHANGE:
                return True
        return False

    def _home_rules(self) -> Rules:
        plan = self.home_plan
        rules = {plan.folder: self._write}
        # A home of the job's own has links into the lasting one, or copies that name its path.
        if not (plan.fresh or (plan.mounted and plan.apart)):
            rules.setdefault(f"{plan.lasting}/home", READ & self._write if plan.apart else self._write)
        return rules


@lru_cache(16)
def _reach(
    defaults: Defaults,
    private: tuple[str, ...],
    sealed: bool,
    grants: tuple[tuple[str, int], ...],
    mounts: tuple[tuple[str, int], ...],
    denied: tuple[str, ...],
    variables: tuple[str, ...],
    outer: Reach | None,
) -> Reach:
    """It does not look at the disk, so its results never go stale."""
    home, granted, given = defaults.home, dict(grants), dict(mounts)
    rules = {"/dev": LIST} | dict.fromkeys(defaults.readable(sealed=sealed), READ)
    if access_at(granted | given, home):
        rules = {f"{home}/{name}": NONE for name in defaults.names if name[0] == "."} | rules
    elif home != "/":
        rules[home] = NONE
    # A link in the home folder is shown if it is plain, or leads to a grant. Its target keeps its own rule.
    for link, target in defaults.home_links.items():
        if not (sealed or is_tools(link[len(home) + 1 :])) or any(inside(path, target) for path in granted):
            rules[link] = READ
    rules |= dict.fromkeys(defaults.devices, WRITE)
    rules |= dict.fromkeys(defaults.logins, NONE) | dict.fromkeys(defaults.system_secrets, LIST) | granted
    # A grant for reading must not take writing away, nor a default open what a mount has closed.
    writable = {path: access for path, access in (rules | given).items() if access & CHANGE}
    mounted = {"/": READ} | given
    for path, access in rules.items():
        if path not in granted and not access_at(mounted, path):
            rules[path] = NONE
        elif access == READ:
            rules[path] |= access_at(writable, path)
        elif access == LIST and path != "/dev":
            rules[path] &= access_at(rules, parent_of(path))
    rules = _denying(rules | given, denied)
    rules = _common(rules, outer.rules) if outer else rules
    rules = {path: access for path, access in rules.items() if not any(inside(path, top) for top in private)}
    # A sealed job's home has only the names that lead to something of its own.
    reached = (*private, *(path for path, access in rules.items() if access))
    shown = [n for n in defaults.names if not sealed or any(inside(path, f"{home}/{n}") for path in reached)]
    # $MUR_HOME is a mount point there, whatever its name.
    shown = [name for name in shown if not is_tools(name)] + _tools_names(home, private[:1])
    return _with_home(rules, defaults, shown, granted, (*granted, *given), denied, variables)


def _with_home(
    rules: Rules,
    defaults: Defaults,
    shown: list[str],
    granted: Rules,
    named: tuple[str, ...],
    denied: tuple[str, ...],
    variables: tuple[str, ...],
) -> Reach:
    home = defaults.home
    plain = (name for name in defaults.names if not is_tools(name))
    usual = tuple(dict.fromkeys((*plain, *shown, *_tools_names(home, defaults.toolchains))))
    opened = _tools_names(home, (path for path, access in rules.items() if access & READ_FILES))
    entries = {name: f"{home}/{name}" for name in (*shown, *opened)}
    files, usual_files, redacted = {}, {}, []
    for name, copy in defaults.settings.copies.items():
        source = defaults.settings_sources[name]
        usual_files[name] = _with_variables(copy.text, ())
        if access_at(granted, source) and access_at(rules, source) & READ_FILES:
            entries.setdefault(name, source)
        elif any(inside(source, path) for path in denied):
            files[name] = ""
        else:
            entries.pop(name, None)
            files[name] = _with_variables(copy.text, variables)
            redacted += [copy.source] * copy.lost_secret
    for names in (entries, files):
        for name in [name for name in names if any(inside(parent_of(name), above) for above in entries)]:
            del names[name]
    usual = tuple(name for name in usual if name not in usual_files)
    is_usual = files == usual_files and not _tools_names(home, named) and entries.keys() <= set(usual)
    return Reach(rules, entries, files, usual, usual_files, is_usual, tuple(redacted), named + denied)


def _tools_names(home: str, paths: Iterable[str]) -> list[str]:
    return list(filter(is_tools, (path[len(home) + 1 :] for path in paths if path.startswith(f"{home}/"))))


def _denying(rules: Rules, denied: Iterable[str]) -> Rules:
    """Closes these paths, whatever is granted within them."""
    if not (closed := dict.fromkeys(denied, NONE)):
        return rules
    rest = {"/": READ} | closed
    return {path: access for path, access in rules.items() if access_at(rest, path)} | closed


def _common(first: Rules, second: Rules) -> Rules:
    return {path: access_at(first, path) & access_at(second, path) for path in first | second}


def is_tools(name: str) -> bool:
    """Whether a path in the home folder is where tools keep their state, and not a person's own files."""
    return name.startswith(".") or name.partition("/")[0] in _TOOLS_FOLDERS


def homes_folder(mur_home: str | Path) -> Path:
    return Path(mur_home, "mcp/homes")


@lru_cache(64)
def lasting_folder(mur_home: str | Path, project: Path | None) -> Path:
    return homes_folder(mur_home) / hashlib.sha256(os.fsencode(project or "")).hexdigest()[:16]


def _with_variables(text: str, granted: tuple[str, ...]) -> str:
    """Drops the lines that take a token from a variable which the job lacks: they would send nonsense."""
    return re.sub(r"(?m)^.*_\w+=.*\$\{(\w+)\}.*\n", lambda line: line[0] * (line[1] in granted), text)


def _scoped_folder(spec: SandboxSpec) -> Path:
    scope = spec.capabilities.filesystem.scope
    if not scope:
        return spec.work
    folder = real(spec.work / scope)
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


def entries_of(path: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(path))
    except OSError:
        return []


def tmp_layer_files(layer: Path, folder: str = "/tmp") -> Path:
    """Where the files lie that jobs wrote to /tmp, or to /var/tmp."""
    return layer / folder[1:].replace("/", "-")


def inode(path: str) -> int:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return 0
