"""The mounts that enforce a policy under namespaces: those that many jobs share, and each job's own."""

import glob
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mur_mcp.process.helper.mount_calls import (
    CREATE,
    NO_DEVICES,
    NO_EXEC,
    OPTIONAL,
    READ_ONLY,
    ROOT_ALIAS,
    Entry,
)
from mur_mcp.sandbox import mounts
from mur_mcp.sandbox.own_folders import USER_INSTALLS, furnish_home
from mur_mcp.sandbox.policy import (
    CHANGE,
    EXECUTE,
    NONE,
    READ,
    READ_FILES,
    SERVICE_MANAGERS,
    Overlay,
    Policy,
    Rules,
    access_at,
    entries_of,
    inside,
    on_disk,
    parent_of,
    tmp_layer_files,
)

# A closed folder can be passed through, to what is reopened in it, but not listed.
_CLOSED, _OPEN = 0o111, 0o755
TMPDIR = "/run/tmp"
TMP_FOLDERS = ("/tmp", "/var/tmp")
_DEV: tuple[Entry, ...] = (
    *(("pts", _OPEN), ("shm", _OPEN), ("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd")),
    *((name, f"/proc/self/fd/{number}") for number, name in enumerate(("stdin", "stdout", "stderr"))),
)
# /run is where services listen, so it is hidden but for these.
_SHOWN_IN_RUN = ("media", "mount", "host", "udev", "wrappers", "nvidia*", "opengl-driver*")
# ssh refuses to include a file of an unknown owner, as root is in a job, so the job gets copies of its own.
_SSH_INCLUDES = ("/etc/ssh/ssh_config.d/*", "/etc/crypto-policies/back-ends/openssh.config")


class MountStep(NamedTuple):
    """One mount, as the namespace keeper takes it."""

    at: str
    # bind, folder, new or borrow.
    kind: str
    arguments: tuple[Any, ...]
    flags: int = 0


class FileTree:
    """Plans one of a job's two lists of mounts, outermost first.

    `stage` has the keeper make a `folder` or an `overlay`, and returns the path to bind it from.
    """

    def __init__(self, policy: Policy, stage: Callable[..., str]) -> None:
        self._policy, self._stage, self._views = policy, stage, policy.spec.views
        self._rules: Rules = {}
        # Mounts that are wanted whatever the rules say, and then all of them.
        self._given: dict[str, MountStep] = {}
        self._planned: dict[str, MountStep] = {}
        # The mounts that show nothing of the host but what is mounted in them.
        self._bare: set[str] = set()

    def shared(self) -> list[MountStep]:
        """All but the job's own folders."""
        policy = self._policy
        self._rules = shared_rules(policy)
        self._folder("/dev", _OPEN, _DEV)
        if policy.sealed:
            self._folder("/", _OPEN, _with_folders({"/proc": _OPEN, **policy.defaults.sealed_links}, "/"))
        for path in filter(os.path.isdir, (policy.home, policy.private[0])):
            if path != "/" and not inside(path, "/dev/shm"):
                self._folder(path, _CLOSED)
        self._run()
        self._tmp_folders()
        self._sockets()
        replaced = _replaced_files(self._rules)
        staged = self._stage(
            "folder", *((str(number), text) for number, text in enumerate(replaced.values()))
        )
        for number, path in enumerate(replaced):
            self._given[path] = MountStep(path, "bind", (f"{staged}/{number}",), READ_ONLY | OPTIONAL)
        return self._plan(own=False)

    def own(self) -> list[MountStep]:
        """The job's home, its folders in $MUR_HOME, and a new /dev/shm with what it is granted there."""
        policy, spec, top = self._policy, self._policy.spec, self._policy.private[0]
        self._rules = {path: access for path, access in policy.rules.items() if _is_own(policy, path)}
        self._cover(MountStep("/dev/shm", "new", ("tmpfs", "mode=1777"), NO_DEVICES))
        # The job's folder can be listed, for `ls ..`; the folders above it cannot.
        job = str(spec.work.parent)
        self._folder(
            top, _CLOSED, _with_folders({job: 0o555}, top, _CLOSED) if inside(parent_of(job), top) else []
        )
        self._home()
        self._sockets()
        tmp_flags = flags_for(self._rules.pop(str(spec.tmp))) | CREATE
        return [*self._plan(own=True), MountStep(TMPDIR, "bind", (str(spec.tmp),), tmp_flags)]

    def _cover(self, mount: MountStep) -> None:
        self._given[mount.at] = mount
        self._bare.add(mount.at)

    def _folder(self, at: str, mode: int, entries: Sequence[Entry] = ()) -> None:
        self._cover(MountStep(at, "folder", (mode, tuple(entries)), READ_ONLY))

    def _show(self, *paths: str) -> None:
        """Gives each a rule of its own, so that it gets a mount of its own where its folder is covered."""
        for path in paths:
            self._rules.setdefault(path, self._policy.access(path))

    def _home(self) -> None:
        policy, home, own = self._policy, self._policy.home, str(self._policy.spec.home)
        self._show(*(path for path in policy.home_entries.values() if inside(path, home)))
        furnish_home(policy, mounted=(mounted := home_of(policy) == home))
        if not mounted:
            if home != "/" and os.path.isdir(home):
                self._folder(home, _OPEN)
            return
        flags = flags_for(self._rules.pop(own))
        self._cover(MountStep(home, "bind", (own,), flags))
        for name in USER_INSTALLS:
            if self._rules.get(path := f"{home}/{name}") == READ and not _holds_mounts(path):
                source = self._stage("overlay", path, f"{own}/{name}", f"{own}.work-{os.path.basename(name)}")
                self._given[path] = MountStep(path, "bind", (source,), flags)

    def _run(self) -> None:
        self._show(os.path.realpath("/etc/resolv.conf"))
        self._show(*(path for pattern in _SHOWN_IN_RUN for path in glob.glob(f"/run/{pattern}")))
        entries = [entry for entry in entries_of("/run") if entry.path not in (TMPDIR, *SERVICE_MANAGERS)]
        if self._policy.network.unix_sockets is True:
            self._show(*(entry.path for entry in entries))
        links = [(entry.name, os.readlink(entry)) for entry in entries if entry.is_symlink()]
        self._folder("/run", _OPEN, [*([] if self._policy.sealed else links), ("tmp", _OPEN)])

    def _tmp_folders(self) -> None:
        """Makes /tmp and /var/tmp writable and spares the host's, unless a grant or `deny` names them."""
        policy = self._policy
        # A repository around the work folder stays read-only. In the overlay, a commit to it would be lost.
        above = (str(top) for top in policy.cwd.parents if os.path.exists(top / ".git"))
        self._show(*(top for top in above if any(inside(parent_of(top), path) for path in TMP_FOLDERS)))
        flags = flags_for(policy.access(str(policy.spec.tmp)) | CHANGE)
        for path in TMP_FOLDERS:
            plain = path not in self._rules and policy.access(path) == (NONE if policy.sealed else READ)
            if not (plain and os.path.realpath(path) == path and os.path.isdir(path)):
                continue
            upper = tmp_layer_files(policy.spec.tmp_layer, path)
            with suppress(FileExistsError):
                upper.mkdir(parents=True)
                upper.chmod(0o1777)
            # The kernel makes no overlay of a folder with mounts in it. Its entries are then shown singly.
            if policy.sealed or _holds_mounts(path):
                self._show(*(entry.path for entry in entries_of(path) if not policy.sealed))
                self._cover(MountStep(path, "bind", (str(upper),), flags))
            else:
                source = self._stage("overlay", path, str(upper), f"{upper}.work")
                self._given[path] = MountStep(path, "bind", (source,), flags)

    def _sockets(self) -> None:
        """A read-only mount does not stop a `connect`, so each socket that the host has now gets a rule."""
        policy = self._policy
        for path in (os.path.realpath(os.fsdecode(name)) for name in host_sockets()):
            if policy.is_private(path) or inside(path, "/dev/shm") or not os.path.exists(path):
                continue
            barred = any(inside(path, top) for top in (*SERVICE_MANAGERS, *policy.denied))
            if policy.network.unix_sockets is not True or barred:
                self._rules |= {path: NONE} if policy.access(path) & READ_FILES else {}
            elif not policy.sealed:
                self._rules[path] = policy.access(path) | READ

    def _plan(self, *, own: bool) -> list[MountStep]:
        starts = {str(view.at) for view in self._views}
        for path in list(self._rules):
            if path not in self._given and not self._type(path):
                self._guard_absent(path)
        paths = (path for path in (*self._rules, *starts) if _is_own(self._policy, path) == own)
        for path in sorted({*paths, *self._given}):
            around = self._around(path)
            if mount := self._given.get(path) or self._needed(path, around, is_view=path in starts):
                self._add(mount, around)
        return list(self._planned.values())

    def _source(self, path: str) -> str:
        """Where the fork server finds what the job is to see at `path`."""
        for view in reversed(self._views):
            if inside(path, str(view.at)):
                top = f"{os.path.realpath(view.source.parent)}/{view.source.name}"
                if isinstance(view, Overlay):
                    top = self._stage("overlay", top, str(view.upper), f"{view.upper}.work")
                return top + path[len(str(view.at)) :]
        return path

    def _type(self, path: str) -> int:
        for place in on_disk(self._views, path):
            with suppress(OSError):
                return stat.S_IFMT(os.lstat(place).st_mode)
        return 0

    def _around(self, path: str) -> MountStep | None:
        while path != "/":
            if (path := parent_of(path)) in self._planned:
                return self._planned[path]
        return None

    def _guard_absent(self, path: str) -> None:
        """Nothing can be mounted on a closed or read-only path that does not exist. Its folder is frozen."""
        above = parent_of(path)
        while not self._type(above):
            above = parent_of(above)
        access = self._policy.access(above)
        if access & CHANGE and not self._rules[path] & CHANGE:
            names = (entry.name for place in on_disk(self._views, above) for entry in entries_of(place))
            self._show(*(os.path.join(above, name) for name in names))
            self._rules[above] = access & ~CHANGE

    def _needed(self, path: str, around: MountStep | None, *, is_view: bool) -> MountStep | None:
        access, kind = self._rules.get(path, self._policy.access(path)), self._type(path)
        if kind in (0, stat.S_IFLNK) or inside(path, "/proc") or not (around or path == "/"):
            return None
        hidden = bool(around and around.at in self._bare)
        if not access & READ_FILES:
            # No socket can be reached through an overlay.
            if hidden or (kind == stat.S_IFSOCK and around and around.at in self._given):
                return None
            if kind == stat.S_IFDIR:
                self._bare.add(path)
                return MountStep(path, "folder", (_CLOSED, ()), READ_ONLY | OPTIONAL)
            # /dev/null on a mount that forbids devices covers a file so that not even root can open it.
            return MountStep(path, "bind", ("/dev/null",), READ_ONLY | NO_DEVICES | OPTIONAL)
        # Writing to a device needs no writable mount, and a read-only one protects its mode.
        flags = READ_ONLY if inside(path, "/dev") and not inside(path, "/dev/shm") else flags_for(access)
        inherited = around and around.at not in self._given and around.flags & ~(CREATE | OPTIONAL) == flags
        if inherited and not (hidden or is_view):
            return None
        return MountStep(path, "bind", (self._source(path),), flags | OPTIONAL | CREATE * is_view)

    def _add(self, mount: MountStep, around: MountStep | None) -> None:
        if around and around.at in self._bare:
            mount = mount._replace(flags=mount.flags | CREATE)
        elif around and around.at not in self._given and not around.flags & READ_ONLY:
            # Renaming a folder above this mount would carry the mount away from its path, and leave that
            # path unguarded. A mount point cannot be renamed, so each folder in between becomes one.
            step, flags = around.at.rstrip("/"), around.flags & ~CREATE | OPTIONAL
            for name in mount.at[len(step) + 1 :].split("/")[:-1]:
                step = f"{step}/{name}"
                self._planned[step] = MountStep(step, "bind", (self._source(step),), flags)
        self._planned[mount.at] = mount


def home_of(policy: Policy) -> str:
    """A job's $HOME. Its own folder stands at the user's, unless it is to write in that one."""
    covered = policy.home != "/" and os.path.isdir(policy.home) and not policy.access(policy.home) & CHANGE
    return policy.home if covered else str(policy.spec.home)


def shared_rules(policy: Policy) -> Rules:
    return {path: access for path, access in policy.rules.items() if not _is_own(policy, path)}


def _is_own(policy: Policy, path: str) -> bool:
    in_home = policy.home != "/" and inside(path, policy.home)
    return in_home or inside(path, policy.private[0]) or inside(path, "/dev/shm")


def _holds_mounts(folder: str) -> bool:
    return any(inside(parent_of(mount.point), folder) for mount in mounts.mounts())


def _with_folders(contents: dict[str, bytes | str | int], top: str, mode: int = _OPEN) -> list[Entry]:
    """As entries relative to `top`, each after the folders that hold it."""
    entries: dict[str, bytes | str | int] = {}
    for path, content in contents.items():
        parts = path[len(top) :].strip("/").split("/")
        for depth in range(1, len(parts)):
            entries.setdefault("/".join(parts[:depth]), mode)
        entries["/".join(parts)] = content
    return list(entries.items())


def _replaced_files(rules: Rules) -> dict[str, bytes]:
    replaced = {}
    if os.getuid() == 0:
        alias = {
            "passwd": f"root:x:{ROOT_ALIAS}:{ROOT_ALIAS}:root:{Path('~root').expanduser()}:/bin/bash",
            "group": f"root:x:{ROOT_ALIAS}:",
        }
        additions = {f"/etc/{name}": f"{line}\n".encode() for name, line in alias.items()}
    else:
        additions = dict.fromkeys((path for pattern in _SSH_INCLUDES for path in glob.glob(pattern)), b"")
    for path, addition in additions.items():
        with suppress(OSError):
            if access_at(rules, path := os.path.realpath(path)) == READ:
                replaced[path] = Path(path).read_bytes() + addition
    return replaced


def host_sockets() -> frozenset[bytes]:
    rows = (row.split(maxsplit=7) for row in Path("/proc/net/unix").read_bytes().splitlines())
    return frozenset(row[7] for row in rows if len(row) == 8 and row[7].startswith(b"/"))


def flags_for(access: int) -> int:
    return NO_DEVICES | (0 if access & CHANGE else READ_ONLY) | (0 if access & EXECUTE else NO_EXEC)
