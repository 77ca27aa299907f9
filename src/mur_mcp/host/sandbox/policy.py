"""Which paths a job may read and write. The longest matching path decides, and `deny` beats all."""

import glob
import os
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from mur_mcp.errors import MurError
from mur_mcp.host.sandbox import landlock_rules as landlock
from mur_mcp.host.sandbox.landlock_rules import CONNECT, EXECUTE, LIST, READ, WRITE
from mur_mcp.host.sandbox.spec import SandboxSpec

Policy = dict[str, int]

_FRESH_SECS = 1.0
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "shm")
# In the home folder every dot-name is closed, since any may hold a login. These hold toolchains.
_TOOLCHAINS = (
    ".pyenv .rbenv .rvm .nvm .fnm .volta .bun .deno .rustup .cargo .asdf .sdkman .jdks .dotnet .ghcup .opam "
    ".conda .pixi .rye .virtualenvs .venv .venvs .nix-profile .linuxbrew .npm-global .tool-versions "
    ".local/bin .local/lib .local/pipx .local/share/uv .local/share/pipx .local/share/mise .local/share/fnm "
    ".local/share/pnpm .local/share/virtualenvs .local/share/hatch .config/mise .config/nvm "
    ".cache/pypoetry/virtualenvs .cache/ms-playwright"
)
_SHARED_DOT_FOLDERS = (".local", ".config", ".cache")
_HOME_CREDENTIALS = (
    ".ssh .gnupg .aws .azure .kube .docker .netrc .npmrc .pypirc .git-credentials .cargo/credentials "
    ".cargo/credentials.toml .gem/credentials .claude .claude.json .codex .gemini snap"
)
_SYSTEM_CREDENTIALS = (
    "/etc/shadow* /etc/gshadow* /etc/sudoers* /etc/ssh/ssh_host_*_key /etc/ssl/private /etc/krb5.keytab "
    "/run/secrets /run/credentials"
)
# Whoever listens on these starts processes outside the job's cgroup.
_SERVICE_MANAGERS = ("/run/systemd", "/run/dbus", "/run/user")


def inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def rights_at(policy: Mapping[str, int], path: str) -> int:
    return policy.get(max((key for key in policy if inside(path, key)), key=len, default=""), 0)


def _real(paths: Iterable[str | Path]) -> list[str]:
    return [os.path.realpath(os.path.expanduser(path)) for path in paths]


def _toolchains(home: str) -> list[str]:
    """The usual ones, and whichever dot-folder holds a part of PATH."""
    names = _TOOLCHAINS.split()
    for folder in _real(os.get_exec_path()):
        parts = Path(os.path.relpath(folder, home)).parts
        if inside(folder, home) and parts and parts[0].startswith("."):
            depth = 3 if parts[:2] == (".local", "share") else 2 if parts[0] in _SHARED_DOT_FOLDERS else 1
            names.append("/".join(parts[:depth]))
    return [f"{home}/{name}" for name in names]


def _defaults() -> Policy:
    home = os.path.realpath(Path.home())
    policy: Policy = {"/": READ, "/dev": LIST}
    policy |= dict.fromkeys(_real(f"/dev/{name}" for name in _DEVICES), WRITE)
    policy |= dict.fromkeys(glob.glob(f"{glob.escape(home.rstrip('/'))}/.*"), 0)
    policy |= dict.fromkeys(filter(os.path.exists, _real(_toolchains(home))), READ)
    private = _real([f"/run/user/{os.getuid()}", *(f"{home}/{name}" for name in _HOME_CREDENTIALS.split())])
    policy |= dict.fromkeys(filter(os.path.exists, private), 0)
    system = (path for pattern in _SYSTEM_CREDENTIALS.split() for path in glob.glob(pattern))
    return policy | {path: LIST for path in _real(system) if os.access(path, os.R_OK)}


def scoped_folder(spec: SandboxSpec) -> Path:
    scope = spec.capabilities.filesystem.scope
    if not scope:
        return spec.work
    folder = Path(os.path.realpath(spec.work / scope))
    if not folder.is_relative_to(spec.work):
        raise MurError("E-CAP-002", f"filesystem.scope leads out of the work folder, to {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class PathPolicy:
    """Two Landlock layers. The large one covers all but $MUR_HOME, and is made once for many jobs."""

    def __init__(self, spec: SandboxSpec, cwd: Path, mur_home: str, cache: Path, git_config: Path) -> None:
        files, self._mur_home = spec.capabilities.filesystem, mur_home
        write = WRITE if files.workdir_exec else WRITE & ~EXECUTE
        work = {str(spec.work): 0, str(cwd): write}
        for path in _real(spec.work / part for part in files.read_only):
            if inside(path, str(spec.work)) or inside(str(cwd), path):
                work[str(cwd) if inside(str(cwd), path) else path] = READ & write
        # Links among these are never followed: a job may have planted one.
        given = dict.fromkeys(map(str, (git_config, *spec.read)), READ) | dict.fromkeys(
            map(str, spec.write), WRITE
        )
        given |= {str(cache): write, str(spec.home): write, str(spec.tmp): write} | work
        # Each command is its own Landlock domain, and must reach the sockets that the job's others made.
        own = {
            path: rights | CONNECT * (rights == write)
            for path, rights in given.items()
            if inside(path, mur_home)
        }
        self._own = _denying(own, files.deny)
        outside = tuple((path, rights) for path, rights in given.items() if path not in own)
        connects = spec.capabilities.network.unix_sockets is True
        # A folder that was removed and made again is another folder to Landlock.
        inode = 0 if str(cwd) in own else cwd.stat().st_ino
        self._outside = _outside(
            _Grants(mur_home, files.read, files.write, files.deny, outside, connects, inode)
        )

    def rights(self, path: str) -> int:
        return rights_at(self._own if inside(path, self._mur_home) else self._outside.policy(), path)

    def decided_within(self, folder: str) -> list[str]:
        """The folder, and the paths beneath it whose rights may differ from it."""
        paths = (*self._outside.policy(), self._mur_home, *self._own)
        return [folder, *(path for path in paths if inside(path, folder))]

    def rulesets(self) -> list[int]:
        """New descriptors, for the caller to close."""
        shared, around_home = self._outside.layer()
        own = landlock.ruleset([around_home, landlock.Rules(self._own)], abstract_sockets=True)
        return [os.dup(shared.fileno()), own]


def _denying(policy: Policy, deny: tuple[str, ...]) -> Policy:
    for denied in _real(deny):
        policy = {path: rights for path, rights in policy.items() if not inside(path, denied)} | {denied: 0}
    return policy


class _Grants(NamedTuple):
    mur_home: str
    read: tuple[str, ...]
    write: tuple[str, ...]
    deny: tuple[str, ...]
    given: tuple[tuple[str, int], ...]
    connects: bool
    work_inode: int


class _Outside:
    """The policy beyond $MUR_HOME. It is soon made again, since files come and go."""

    def __init__(self, grants: _Grants) -> None:
        self._grants = grants
        self._policy: tuple[Policy, float] = {}, -_FRESH_SECS
        self._layer: tuple[FileIO, landlock.Rules] | None = None
        self._listings: list[landlock.Rules] = []

    def policy(self) -> Policy:
        if time.monotonic() - self._policy[1] > _FRESH_SECS:
            self._policy = self._make_policy(), time.monotonic()
        return self._policy[0]

    def _make_policy(self) -> Policy:
        grants, given = self._grants, dict(self._grants.given)
        policy = (
            _defaults()
            | dict.fromkeys(_real(grants.read), READ)
            | dict.fromkeys(_real(grants.write), WRITE)
            | given
        )
        # A grant for reading must not take writing away.
        writable = {path: rights for path, rights in policy.items() if rights & ~READ}
        for path, rights in policy.items():
            if rights == READ and path not in given:
                policy[path] |= rights_at(writable, path)
        return {
            path: rights
            for path, rights in _denying(policy, grants.deny).items()
            if not inside(path, grants.mur_home)
        }

    def layer(self) -> tuple[FileIO, landlock.Rules]:
        """Its ruleset, which leaves $MUR_HOME to the job's own layer, and that layer's rules for the rest."""
        if not (self._layer and all(part.fresh() for part in self._listings)):
            grants, everything = self._grants, WRITE | CONNECT
            parts = [landlock.Rules(self._make_policy() | {grants.mur_home: everything})]
            if grants.connects and landlock.abi() >= landlock.UNIX_ABI:
                closed = dict.fromkeys((*_SERVICE_MANAGERS, *_real(grants.deny)), 0)
                parts.append(landlock.Rules({"/": CONNECT} | closed))
            ruleset = FileIO(landlock.ruleset(parts, abstract_sockets=grants.connects))
            self._layer = ruleset, landlock.Rules({"/": everything, grants.mur_home: 0})
            for part in parts:
                part.close()
            self._listings = [*parts, self._layer[1]]
        return self._layer


_outside = lru_cache(maxsize=8)(_Outside)
