"""The mounts that enforce a policy under namespaces: those that many jobs share, and each job's own."""

import glob
import os
import stat
from collections.abc import Sequence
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
from mur_mcp.sandbox.own_folders import USER_INSTALLS
from mur_mcp.sandbox.policy import (
    CHANGE,
    EXECUTE,
    NONE,
    READ,
    READ_FILES,
    SERVICE_MANAGERS,
    Policy,
    Rules,
    access_at,
    entries_of,
    inside,
    on_disk,
    parent_of,
)
from mur_mcp.sandbox.spec import View

# A closed folder can be passed through, to what is reopened in it, but not listed.
CLOSED, OPEN = 0o111, 0o755
# Kinds of mount that show nothing but what is mounted in them.
_EMPTY = ("folder", "skeleton", "new", "bare tmp")
TMPDIR = "/run/tmp"
TMP_FOLDERS = ("/tmp", "/var/tmp")
_DEV: tuple[Entry, ...] = (
    *(("pts", OPEN), ("shm", OPEN), ("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd")),
    *((name, f"/proc/self/fd/{number}") for number, name in enumerate(("stdin", "stdout", "stderr"))),
)
# /run is where services listen, so it is hidden but for these.
_SHOWN_IN_RUN = ("media", "mount", "host", "udev", "wrappers", "nvidia*", "opengl-driver*")
# ssh refuses to include a file of an unknown owner, as root is in a job, so the job gets copies of its own.
_SSH_INCLUDES = ("/etc/ssh/ssh_config.d/*", "/etc/crypto-policies/back-ends/openssh.config")


class MountStep(NamedTuple):
    """One mount, as the namespace keeper takes it."""

    at: str
    # bind, folder, skeleton, overlay, new or borrow; or `tmp` or `bare tmp`, which become binds.
    kind: str
    arguments: tuple[Any, ...]
    flags: int = 0
    # Mounts beneath `at` that stay on top, by relative path.
    lifted: tuple[str, ...] = ()


class SharedTree(NamedTuple):
    """The mounts that many jobs have in common. A `skeleton` mount's argument is a path among `skeleton`."""

    mounts: list[MountStep]
    skeleton: list[Entry]
    # The user's home folder, if each job covers it with an overlay of its own; and what then stays on top.
    home: str | None
    lifted: tuple[str, ...]
    # Folders in it that get overlays too, by relative path.
    user_installs: tuple[str, ...]


def shared_tree(policy: Policy) -> SharedTree:
    rules, home = shared_rules(policy), policy.home
    host_mounts = [mount.point for mount in mounts.mounts()]
    given = [folder("/dev", OPEN, _DEV), _run(policy, rules), *_tmp_folders(policy, rules, host_mounts)]
    if policy.sealed:
        given.append(folder("/", OPEN, _with_folders({"/proc": OPEN, **policy.defaults.sealed_links}, "/")))
    skeleton: dict[str, bytes | str | int] = {"home": OPEN}
    has_home = home != "/" and os.path.isdir(home)
    if has_home:
        given.append(MountStep(home, "skeleton", ("home",), READ_ONLY))
        skeleton |= {f"home/{name}": os.fsencode(text) for name, text in policy.home_files.items()}
        for name, path in policy.home_entries.items():
            rules.setdefault(path, access_at(rules, path))
            nested = any(inside(parent_of(name), other) for other in policy.home_entries)
            if path != f"{home}/{name}" and not nested:
                skeleton[f"home/{name}"] = path
    for number, (path, content) in enumerate(_replaced_files(rules).items()):
        skeleton[str(number)] = content
        given.append(MountStep(path, "skeleton", (str(number),), READ_ONLY | OPTIONAL))
    _rule_on_sockets(policy, rules)
    if os.path.isdir(policy.private[0]) and not inside(policy.private[0], "/dev/shm"):
        given.append(folder(policy.private[0], CLOSED))
    views = [view for view in policy.spec.views if not _is_own(policy, str(view.at))]
    planned = _Planner(rules, given, views).mounts()
    # Where the home folder itself is granted for writing, an overlay would swallow what is meant for it.
    if not has_home or access_at(rules, home) & CHANGE:
        return SharedTree(planned, _with_folders(skeleton, ""), None, (), ())
    within = [mount.at[len(home) + 1 :] for mount in planned if inside(parent_of(mount.at), home)]
    lifted = tuple(name for name in within if not any(inside(parent_of(name), other) for other in within))
    installs = tuple(
        name
        for name in USER_INSTALLS
        if name in lifted and rules.get(f"{home}/{name}") == READ
        if not any(inside(parent_of(point), f"{home}/{name}") for point in (*host_mounts, *rules))
    )
    return SharedTree(planned, _with_folders(skeleton, ""), home, lifted, installs)


def own_mounts(policy: Policy, *, with_home: bool) -> list[MountStep]:
    """The job's folders in $MUR_HOME, and what it is granted in /dev/shm, over a new one of its own."""
    spec, top = policy.spec, policy.private[0]
    rules = {
        path: access for path, access in policy.rules.items() if _is_own(policy, path) and path != "/dev/shm"
    }
    tmp_flags = flags_for(access_at(rules, str(spec.tmp))) | CREATE
    # The job sees these two at $TMPDIR and $HOME instead.
    for path in (spec.tmp, *[spec.home] * (not with_home)):
        rules.pop(str(path), None)
    # The job's folder can be listed, for `ls ..`; the folders above it cannot.
    job = str(spec.work.parent)
    listed = _with_folders({job: 0o555}, top, CLOSED) if inside(parent_of(job), top) else []
    given = [MountStep("/dev/shm", "new", ("tmpfs", "mode=1777"), NO_DEVICES), folder(top, CLOSED, listed)]
    views = [view for view in spec.views if _is_own(policy, str(view.at))]
    return [*_Planner(rules, given, views).mounts(), MountStep(TMPDIR, "bind", (str(spec.tmp),), tmp_flags)]


def shared_rules(policy: Policy) -> Rules:
    return {path: access for path, access in policy.rules.items() if not _is_own(policy, path)}


def _is_own(policy: Policy, path: str) -> bool:
    return inside(path, policy.private[0]) or inside(path, "/dev/shm")


def _with_folders(contents: dict[str, bytes | str | int], top: str, mode: int = OPEN) -> list[Entry]:
    """As entries relative to `top`, each after the folders that hold it."""
    entries: dict[str, bytes | str | int] = {}
    for path, content in contents.items():
        parts = path[len(top) :].strip("/").split("/")
        for depth in range(1, len(parts)):
            entries.setdefault("/".join(parts[:depth]), mode)
        entries["/".join(parts)] = content
    return list(entries.items())


def _run(policy: Policy, rules: Rules) -> MountStep:
    shown = [os.path.realpath("/etc/resolv.conf")]
    if policy.network.unix_sockets is True:
        shown += [entry.path for entry in entries_of("/run") if entry.path not in SERVICE_MANAGERS]
    shown += [path for pattern in _SHOWN_IN_RUN for path in glob.glob(f"/run/{pattern}")]
    for path in shown:
        rules.setdefault(path, access_at(rules, path))
    rules.pop(TMPDIR, None)
    links = [] if policy.sealed else [link for link in links_in("/run") if link[0] != "tmp"]
    return folder("/run", OPEN, [*links, ("tmp", OPEN)])


def _tmp_folders(policy: Policy, rules: Rules, host_mounts: list[str]) -> list[MountStep]:
    """Makes /tmp and /var/tmp writable without changing the host's, unless a grant or `deny` names them."""
    # A repository around the work folder stays read-only. In the overlay, a commit to it would be lost.
    for top in map(str, policy.cwd.parents):
        if any(inside(parent_of(top), path) for path in TMP_FOLDERS) and os.path.exists(f"{top}/.git"):
            rules.setdefault(top, access_at(rules, top))
    found, flags = [], flags_for(policy.access(str(policy.spec.tmp)) | CHANGE)
    for path in TMP_FOLDERS:
        plain = access_at(rules, path) == (NONE if policy.sealed else READ)
        if plain and path not in rules and os.path.realpath(path) == path and os.path.isdir(path):
            # The kernel makes no overlay of a folder with mounts in it. Its entries are then shown singly.
            overlaid = not (policy.sealed or any(inside(parent_of(point), path) for point in host_mounts))
            for entry in () if overlaid or policy.sealed else entries_of(path):
                rules.setdefault(entry.path, READ)
            found.append(MountStep(path, "tmp" if overlaid else "bare tmp", (), flags))
    return found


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


def _rule_on_sockets(policy: Policy, rules: Rules) -> None:
    """A read-only mount does not stop a `connect`, so each socket that the host has now gets a rule."""
    for path in (os.path.realpath(os.fsdecode(name)) for name in host_sockets()):
        if policy.is_private(path) or _is_own(policy, path) or not os.path.exists(path):
            continue
        barred = any(inside(path, top) for top in (*SERVICE_MANAGERS, *policy.denied))
        if policy.network.unix_sockets is not True or barred:
            rules |= {path: NONE} if access_at(rules, path) & READ_FILES else {}
        elif not policy.sealed:
            rules[path] = access_at(rules, path) | READ


def folder(at: str, mode: int, entries: Sequence[Entry] = ()) -> MountStep:
    return MountStep(at, "folder", (mode, tuple(entries)), READ_ONLY)


def flags_for(access: int) -> int:
    return NO_DEVICES | (0 if access & CHANGE else READ_ONLY) | (0 if access & EXECUTE else NO_EXEC)


def links_in(path: str) -> list[Entry]:
    return [(entry.name, os.readlink(entry.path)) for entry in entries_of(path) if entry.is_symlink()]


class _Planner:
    """Finds the mounts that the rules need around the `given` ones, outermost first.

    A bind's source is the path as the job sees it, which may lie in a view.
    """

    def __init__(self, rules: Rules, given: Sequence[MountStep], views: Sequence[View]) -> None:
        self._rules, self._views = dict(rules), views
        self._given = {mount.at: mount for mount in given}
        self._starts = {str(view.at) for view in views}
        self._planned: dict[str, MountStep] = {}

    def mounts(self) -> list[MountStep]:
        for path in list(self._rules):
            if path not in self._given and not self._type(path):
                self._guard_absent(path)
        for path in self._starts:
            self._make_room(path)
        for path in sorted({*self._rules, *self._given, *self._starts}):
            around = self._around(path)
            if mount := self._given.get(path) or self._needed(path, around):
                self._add(mount, around)
        return list(self._planned.values())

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

    def _show_entries(self, path: str) -> None:
        """Gives each entry of a folder a rule of its own, so that the folder itself can be made otherwise."""
        for entry in (entry for place in on_disk(self._views, path) for entry in entries_of(place)):
            inner = os.path.join(path, entry.name)
            self._rules.setdefault(inner, access_at(self._rules, inner))

    def _guard_absent(self, path: str) -> None:
        """Nothing can be mounted on a closed or read-only path that does not exist. Its folder is frozen."""
        above = parent_of(path)
        while not self._type(above):
            above = parent_of(above)
        access = access_at(self._rules, above)
        if access & CHANGE and not self._rules[path] & CHANGE:
            self._show_entries(above)
            self._rules[above] = access & ~CHANGE

    def _make_room(self, at: str) -> None:
        """A view may stand where the host has nothing. The folder above is then rebuilt from its entries."""
        above = at
        while not os.path.lexists(above):
            above = parent_of(above)
        covered = any(inside(parent_of(at), start) for start in self._starts)
        if above not in (at, *self._given) and not covered and access_at(self._rules, above) & READ_FILES:
            self._show_entries(above)
            self._given[above] = folder(above, OPEN, links_in(above))

    def _needed(self, path: str, around: MountStep | None) -> MountStep | None:
        access, kind = access_at(self._rules, path), self._type(path)
        hidden = bool(around and around.kind in _EMPTY)
        if kind in (0, stat.S_IFLNK) or inside(path, "/proc") or not (around or path == "/"):
            return None
        if not access & READ_FILES:
            if hidden or (kind == stat.S_IFSOCK and around and around.kind == "tmp"):
                return None
            # /dev/null on a mount that forbids devices covers a file so that not even root can open it.
            closed = MountStep(path, "bind", ("/dev/null",), READ_ONLY | NO_DEVICES)
            mask = folder(path, CLOSED) if kind == stat.S_IFDIR else closed
            return mask._replace(flags=mask.flags | OPTIONAL)
        # Writing to a device needs no writable mount, and a read-only one protects its mode.
        flags = READ_ONLY if inside(path, "/dev") and not inside(path, "/dev/shm") else flags_for(access)
        inherited = around and around.kind == "bind" and around.flags & ~(CREATE | OPTIONAL) == flags
        if inherited and path not in self._starts:
            return None
        return MountStep(path, "bind", (path,), flags | OPTIONAL)

    def _add(self, mount: MountStep, around: MountStep | None) -> None:
        in_view = bool(around and any(inside(around.at, start) for start in self._starts))
        if around and (around.kind in _EMPTY or (in_view and mount.at in self._starts)):
            mount = mount._replace(flags=mount.flags | CREATE)
        if around and around.kind == "bind" and not around.flags & READ_ONLY:
            # Renaming a folder above this mount would carry the mount away from its path, and leave that
            # path unguarded. A mount point cannot be renamed, so each folder in between becomes one.
            step = around.at.rstrip("/")
            for name in mount.at[len(step) + 1 :].split("/")[:-1]:
                step = f"{step}/{name}"
                self._planned[step] = MountStep(step, "bind", (step,), around.flags & ~CREATE | OPTIONAL)
        self._planned[mount.at] = mount
