"""Which paths a job may read and write. The longest matching path decides, and `deny` beats all."""

import glob
import os
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from mur_mcp.errors import MurError
from mur_mcp.host import landlock
from mur_mcp.host.landlock import CONNECT, EXECUTE, LIST, READ, WRITE
from mur_mcp.host.spec import SandboxSpec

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
    """In two parts, because the large one is the same for most jobs and costly to make."""

    def __init__(self, spec: SandboxSpec, cwd: Path, mur_home: str, cache: Path, git_config: Path) -> None:
        files = spec.capabilities.filesystem
        write = WRITE if files.workdir_exec else WRITE & ~EXECUTE
        work = {str(spec.work): 0} | {str(cwd): write}
        for path in _real(spec.work / part for part in files.read_only):
            work[max(path, str(cwd), key=len) if inside(str(cwd), path) else path] = READ & write
        work = {path: rights for path, rights in work.items() if inside(path, str(spec.work))}
        given = dict.fromkeys(_real(spec.read), READ) | dict.fromkeys(_real(spec.write), WRITE)
        given |= {str(spec.home): write, str(spec.tmp): write} | work
        self._own = _denying(
            {path: rights for path, rights in given.items() if inside(path, mur_home)}, files.deny
        )
        outside = {path: rights for path, rights in given.items() if not inside(path, mur_home)}
        outside |= {str(cache): write, str(git_config): READ}
        connects = spec.capabilities.network.unix_sockets is True
        # A folder that was removed and made again is another folder to Landlock.
        inode = 0 if inside(str(cwd), mur_home) else cwd.stat().st_ino
        self._shared = _shared(
            mur_home, files.read, files.write, files.deny, tuple(outside.items()), connects, inode
        )

    def rights(self, path: str) -> int:
        return rights_at(self._shared.policy() | self._own, path)

    def decided_within(self, folder: str) -> list[str]:
        """The folder, and the paths beneath it whose rights may differ from it."""
        return [folder, *(path for path in self._shared.policy() | self._own if inside(path, folder))]

    def rules(self) -> list[landlock.Rules]:
        return [*self._shared.rules(), landlock.Rules(self._own)]


def _denying(policy: Policy, deny: tuple[str, ...]) -> Policy:
    for denied in _real(deny):
        policy = {path: rights for path, rights in policy.items() if not inside(path, denied)} | {denied: 0}
    return policy


class _Shared:
    def __init__(
        self,
        mur_home: str,
        read: tuple[str, ...],
        write: tuple[str, ...],
        deny: tuple[str, ...],
        given: tuple[tuple[str, int], ...],
        connects: bool,
        _inode: int,
    ) -> None:
        self._mur_home, self._read, self._write, self._deny = mur_home, read, write, deny
        self._given, self._connects = dict(given), connects
        self._rules: list[landlock.Rules] = []
        self._policy: Policy = {}
        self._made = -_FRESH_SECS

    def policy(self) -> Policy:
        if time.monotonic() - self._made > _FRESH_SECS:
            self._policy, self._made = self._make_policy(), time.monotonic()
        return self._policy

    def _make_policy(self) -> Policy:
        granted = dict.fromkeys(_real(self._read), READ) | dict.fromkeys(_real(self._write), WRITE)
        ours = {path: rights for path, rights in granted.items() if not inside(path, self._mur_home)}
        # A grant for reading must not take writing away, nor a default narrow a folder that was handed over.
        policy = _defaults() | ours | self._given
        writable = {path: rights for path, rights in policy.items() if rights & ~READ}
        for path, rights in policy.items():
            if rights == READ and path not in self._given:
                policy[path] |= rights_at(writable, path)
        return _denying(policy | {self._mur_home: 0}, self._deny)

    def rules(self) -> list[landlock.Rules]:
        if not self._rules or not all(part.fresh() for part in self._rules):
            self._rules = [landlock.Rules(self._make_policy())]
            if self._connects and landlock.abi() >= landlock.UNIX_ABI:
                closed = dict.fromkeys((*_SERVICE_MANAGERS, self._mur_home, *_real(self._deny)), 0)
                self._rules.append(landlock.Rules({"/": CONNECT} | closed))
        return self._rules


_shared = lru_cache(maxsize=8)(_Shared)
