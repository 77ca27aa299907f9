"""What one sandbox may touch, in terms that every back end can enforce."""

import functools
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mur_mcp.config.capabilities import Network
from mur_mcp.errors import MurError
from mur_mcp.sandbox.access import (
    CHANGE,
    EXECUTE,
    NONE,
    READ,
    READ_FILES,
    WRITE,
    Rules,
    access_at,
    common,
    denying,
    inside,
    real,
)
from mur_mcp.sandbox.defaults import Defaults
from mur_mcp.sandbox.spec import SandboxSpec, View

_FRESH_SECS = 1.0
_REMEMBERED = 16
# Whoever listens in these starts processes outside the job's cgroup, so no grant opens their sockets.
SERVICE_MANAGERS = ("/run/systemd", "/run/dbus", "/run/user")


class Grants(NamedTuple):
    """All that decides the rules beyond the private folders. The jobs of a batch have the same."""

    read: tuple[str, ...]
    write: tuple[str, ...]
    deny: tuple[str, ...]
    given: tuple[tuple[str, int], ...]
    variables: tuple[str, ...]
    sealed: bool
    # A folder that was removed and made again is another folder to the kernel.
    work_inode: int
    outer: "Grants | None"


@dataclass(frozen=True, eq=False)
class SharedRules:
    """The rules beyond the private folders. It stays one object while they hold, so it can key a cache."""

    rules: Rules
    denied: tuple[str, ...]
    # The user's home folder, what a job sees in it (by relative path, with the real one), and the settings.
    home: str
    home_entries: dict[str, str]
    home_files: dict[str, str]
    # The settings files from which a secret was taken.
    redacted: tuple[str, ...]
    inodes: tuple[int, ...]


class Policy:
    """One sandbox's paths and network. The longest matching path decides, and `deny` beats all."""

    def __init__(
        self, maker: "PolicyMaker", spec: SandboxSpec, cwd: Path, own: Rules, grants: Grants
    ) -> None:
        self._maker, self._grants = maker, grants
        self.spec, self.cwd, self.sealed = spec, cwd, grants.sealed
        self.network: Network = spec.capabilities.network
        # The folders that hold every job's state. They are closed but for `own`.
        self.private, self.own = maker.private, own
        self.cache = maker.cache(spec.name)

    def narrowed(self, spec: SandboxSpec) -> "Policy":
        return self._maker.policy(spec, self)

    def shared(self) -> SharedRules:
        return self._maker.shared(self._grants, self.spec.tmp_layer)

    def rules(self) -> Rules:
        return self.shared().rules | dict.fromkeys(self.private, NONE) | self.own

    def access(self, path: str) -> int:
        private = any(inside(path, folder) for folder in self.private)
        return access_at(self.own if private else self.shared().rules, path)


class PolicyMaker:
    """Makes policies, and keeps what many of them have in common."""

    def __init__(self, mur_home: Path) -> None:
        self.cache = functools.cache((mur_home / "mcp/caches").joinpath)
        self.short_tmp = f"{os.path.realpath('/var/tmp')}/mur-{os.getuid()}"
        self.private = (str(mur_home), self.short_tmp)
        self._shared: dict[Grants, tuple[SharedRules, Defaults, float]] = {}

    @functools.cached_property
    def _defaults(self) -> Defaults:
        return Defaults()

    def policy(self, spec: SandboxSpec, outer: Policy | None = None) -> Policy:
        """With `outer`, it allows only what that does too."""
        files, cwd = spec.capabilities.filesystem, _scoped_folder(spec)
        given = _given(spec, cwd, cache := self.cache(spec.name))
        if spec.starts_processes and not os.path.isdir(cache):
            os.makedirs(cache, exist_ok=True)
        own = {path: access for path, access in given.items() if inside(path, self.private[0])}
        inode = 0 if str(cwd) in own or spec.views else cwd.stat().st_ino
        grants = Grants(
            files.read,
            files.write,
            files.deny,
            tuple(rule for rule in given.items() if rule[0] not in own),
            spec.capabilities.env.allow,
            spec.capabilities.containment == "sealed" or bool(outer and outer.sealed),
            inode,
            outer._grants if outer else None,
        )
        for denied in real(files.deny):
            own = {path: access for path, access in own.items() if not inside(path, denied)}
            own |= {denied: NONE} if inside(denied, self.private[0]) else {}
        return Policy(self, spec, cwd, common(own, outer.own) if outer else own, grants)

    def shared(self, grants: Grants, run: object = None) -> SharedRules:
        if not self._defaults.is_current(run):
            self._defaults = Defaults(self._defaults)
        known, defaults, made = self._shared.pop(grants, (None, None, 0))
        # Granted paths come and go without a sign in the home folder.
        named = grants.read or grants.write or grants.deny or len(grants.given) > 1 or grants.outer
        if not known or defaults is not self._defaults or (named and time.monotonic() - made > _FRESH_SECS):
            fresh, made = self._make(grants), time.monotonic()
            known = known if known and vars(known) == vars(fresh) else fresh
        self._shared[grants] = known, self._defaults, made
        for old in list(self._shared)[:-_REMEMBERED]:
            self._shared.pop(old, None)
        return known

    def _make(self, grants: Grants) -> SharedRules:
        defaults, given, denied = self._defaults, dict(grants.given), real(grants.deny)
        granted = dict.fromkeys(real(grants.read), READ) | dict.fromkeys(real(grants.write), WRITE)
        rules = defaults.rules(sealed=grants.sealed) | granted | given
        # A grant for reading must not take writing away, nor a default open what this job has closed.
        writable = {path: access for path, access in rules.items() if access & CHANGE}
        for path, access in rules.items():
            if access == READ and path not in given:
                rules[path] |= access_at(writable, path)
            if path not in granted and not access_at({"/": READ} | given, path):
                rules[path] = NONE
        rules = denying(rules, denied)
        outer = self.shared(grants.outer) if grants.outer else None
        if outer:
            rules, denied = common(rules, outer.rules), [*denied, *outer.denied]
        rules = {path: rules[path] for path in rules if not any(inside(path, top) for top in self.private)}

        def readable(path: str) -> bool:
            return not inside(path, self.private[0]) and bool(access_at(rules, path) & READ_FILES)

        named = [*defaults.toolchains, *map(os.path.expanduser, grants.read + grants.write), *given]
        names = [name for name in defaults.names if not name.startswith(".")]
        names += [os.path.relpath(path, defaults.home) for path in named if inside(path, defaults.home)]
        entries = {name: os.path.realpath(f"{defaults.home}/{name}") for name in sorted(names) if name != "."}
        files, redacted = {}, []
        for name, copy in defaults.settings.copies.items():
            source = os.path.realpath(copy.source)
            if access_at(granted, source) and readable(source):
                entries[name] = source
            elif not any(inside(source, path) for path in denied):
                files[name] = _with_variables(copy.text, grants.variables)
                redacted += [copy.source.replace(f"{defaults.home}/", "~/", 1)] * copy.lost_secret
        entries = {name: path for name, path in entries.items() if readable(path) and name not in files}
        inodes = tuple(map(_inode, (*rules, *entries.values())))
        return SharedRules(rules, tuple(denied), defaults.home, entries, files, tuple(redacted), inodes)


def _inode(path: str) -> int:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return 0


def _with_variables(text: str, granted: tuple[str, ...]) -> str:
    """Drops the lines that take a token from a variable which the job lacks: they would send nonsense."""
    return re.sub(r"(?m)^.*_\w+=.*\$\{(\w+)\}.*\n", lambda line: line[0] * (line[1] in granted), text)


def _given(spec: SandboxSpec, cwd: Path, cache: Path) -> Rules:
    """The job's own paths. Links among these are never followed: a job may have planted one."""
    files, top = spec.capabilities.filesystem, str(spec.work)
    write = WRITE if files.workdir_exec else WRITE & ~EXECUTE
    work = {top: NONE, str(cwd): write}
    for path in real(spec.work / part for part in files.read_only):
        if inside(path, top) or inside(str(cwd), path):
            work[str(cwd) if inside(str(cwd), path) else path] = READ & write
    given: Rules = {}
    for paths, access in ((spec.closed, NONE), (spec.read, READ), (spec.write, WRITE)):
        given |= dict.fromkeys(map(str, paths), access)
    given |= {str(cache): write, str(spec.home): write, str(spec.tmp): write} | work
    for at in (str(view.at) for view in spec.views):
        if not any(inside(at, path) for path in given):
            given[at] = READ if "." in files.read_only or files.scope else write
    return given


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
            return [f"{top}{path[len(str(view.at)) :]}" for top in (view.upper, view.source) if top]
    return [path]
