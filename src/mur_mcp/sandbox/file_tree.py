"""The mounts that enforce a policy under namespaces: those that many jobs share, and each job's own."""

import glob
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mur_mcp.process import kernel
from mur_mcp.process.helper.mount_calls import (
    CREATE,
    NO_DEVICES,
    NO_EXEC,
    OPTIONAL,
    READ_ONLY,
    ROOT_ALIAS,
    Entry,
)
from mur_mcp.sandbox.command_line import removes_git_folder
from mur_mcp.sandbox.defaults import INSTALLS
from mur_mcp.sandbox.policy import (
    CHANGE,
    EXECUTE,
    NONE,
    READ,
    READ_FILES,
    SERVICE_MANAGERS,
    TMP_FOLDERS,
    GitGuard,
    Overlay,
    Policy,
    Rules,
    access_at,
    entries_of,
    inside,
    is_tools,
    on_disk,
    parent_of,
    tmp_layer_files,
)

# A closed folder can be passed through, to what is reopened in it, but not listed.
_CLOSED, _OPEN = 0o111, 0o755
TMPDIR = "/run/tmp"
_DEV: tuple[Entry, ...] = (
    *(("pts", _OPEN), ("shm", _OPEN), ("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd")),
    *((name, f"/proc/self/fd/{number}") for number, name in enumerate(("stdin", "stdout", "stderr"))),
)
# With `unix_sockets: true` a job sees /run, where services listen, but for the disks and secrets there.
_HIDDEN_IN_RUN = (
    TMPDIR,
    *SERVICE_MANAGERS,
    "/run/media",
    "/run/mount",
    "/run/host",
    "/run/secrets",
    "/run/credentials",
)
_MAY_REMOVE = re.compile(r"\b(rm|mv)\s")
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

    def shared(self, sockets: Iterable[bytes]) -> list[MountStep]:
        """All but the job's own folders. `sockets` are those that the host has now."""
        policy = self._policy
        self._rules = {
            path: access for path, access in policy.reach.rules.items() if not inside(path, "/dev/shm")
        }
        self._folder("/dev", _OPEN, _DEV)
        if not policy.access("/"):
            tops = (
                [] if policy.sealed else [top for top in entries_of("/") if top.is_dir(follow_symlinks=False)]
            )
            self._folder("/", _OPEN, [(name, _OPEN) for name in {"proc", *(top.name for top in tops)}])
        if not inside(policy.private[0], "/dev/shm"):
            self._folder(policy.private[0], _CLOSED)
        self._run()
        self._tmp_folders()
        self._sockets(sockets)
        self._home()
        replaced = _replaced_files(self._rules)
        staged = self._stage(
            "folder", *((str(number), text) for number, text in enumerate(replaced.values()))
        )
        for number, path in enumerate(replaced):
            self._given[path] = MountStep(path, "bind", (f"{staged}/{number}",), READ_ONLY | OPTIONAL)
        return self._plan(own=False)

    def own(self) -> list[MountStep]:
        """The job's folders in $MUR_HOME, a new /dev/shm with what it is granted there, and git's guards."""
        policy, spec, top = self._policy, self._policy.spec, self._policy.private[0]
        self._rules = {path: access for path, access in policy.own.items() if inside(path, top)}
        self._rules |= {path: policy.access(path) for path in policy.reach.named if inside(path, "/dev/shm")}
        self._cover(MountStep("/dev/shm", "new", ("tmpfs", "mode=1777"), NO_DEVICES))
        # The job's folder can be listed, for `ls ..`; the folders above it cannot.
        job = parent_of(str(spec.work))
        self._folder(
            top, _CLOSED, _with_folders({job: 0o555}, top, _CLOSED) if inside(parent_of(job), top) else []
        )
        # The job sees these two at $HOME and $TMPDIR instead.
        if policy.home_plan.mounted:
            self._rules.pop(policy.home_plan.folder, None)
        tmp = MountStep(TMPDIR, "bind", (str(spec.tmp),), flags_for(self._rules.pop(str(spec.tmp))) | CREATE)
        guards = (step for mount in spec.mounts if isinstance(mount, GitGuard) for step in self._guard(mount))
        return [*self._plan(own=True), tmp, *guards]

    def _guard(self, guard: GitGuard) -> Iterator[MountStep]:
        """Git follows a link when it locks and rewrites its config, so a link mounted there diverts that."""
        hooks, config, private = f"{guard.at}/hooks", f"{guard.at}/config", guard.private
        usual = (self._type(hooks), self._type(config)) == (stat.S_IFDIR, stat.S_IFREG)
        access = self._policy.access(hooks) & self._policy.access(config)
        if not access & CHANGE:
            return
        # A folder that holds a mount point cannot be removed.
        line = self._policy.spec.command
        is_to_go = _MAY_REMOVE.search(line) and removes_git_folder(line, self._policy.cwd, guard.at)
        if is_to_go or not (usual and self._type(f"{guard.at}/HEAD")):
            Path(f"{private}.open").touch()
            return
        link = f"{private}.link"
        if not os.path.lexists(link):
            try:
                shutil.copytree(hooks, private, symlinks=True, ignore=shutil.ignore_patterns(".config"))
                for copy in (f"{private}.before", private / ".config"):
                    shutil.copyfile(config, copy, follow_symlinks=False)
                os.symlink("hooks/.config", link)
            except OSError:
                shutil.rmtree(private, ignore_errors=True)
                return
        yield MountStep(hooks, "bind", (str(private),), flags_for(access))
        yield MountStep(config, "bind", (link,), READ_ONLY)

    def _cover(self, mount: MountStep) -> None:
        self._given[mount.at] = mount
        self._bare.add(mount.at)

    def _folder(self, at: str, mode: int, entries: Sequence[Entry] = ()) -> None:
        self._cover(MountStep(at, "folder", (mode, tuple(entries)), READ_ONLY))

    def _show(self, *paths: str) -> None:
        """Gives each a rule of its own, so that it gets a mount of its own where its folder is covered."""
        for path in paths:
            self._rules.setdefault(path, self._policy.access(path))

    def _overlay(self, upper: str, *lowers: str) -> str:
        """Each server has its own work folder, since two may have overlays of one project's folders."""
        plan = self._policy.home_plan
        holders = (top for top in (plan.lasting, parent_of(plan.folder)) if inside(upper, top))
        top = next(holders, parent_of(upper))
        work = f"{top}/overlays/{os.getpid()}{upper[len(top) :].replace('/', '-')}"
        return self._stage("overlay", upper, work, *lowers)

    def _home(self) -> None:
        policy, plan, home = self._policy, self._policy.home_plan, self._policy.home
        if home == "/" or not os.path.isdir(home):
            return
        self._show(*(f"{home}/{name}" for name in policy.reach.home_entries))
        # What lies around a project or a grant takes no writes, which would land in the job's home.
        for path in (*(path for path, access in self._rules.items() if access), policy.private[0]):
            name, _, rest = path[len(home) + 1 :].partition("/")
            if inside(path, home) and rest and not is_tools(name) and not policy.access(f"{home}/{name}"):
                self._folder(f"{home}/{name}", _OPEN)
        if not plan.mounted:
            self._folder(home, _OPEN)
            return
        lasting, flags = f"{plan.lasting}/home", flags_for(policy.access(plan.folder))
        beneath = plan.apart and not plan.fresh
        self._cover(
            MountStep(home, "bind", (self._overlay(plan.folder, lasting) if beneath else plan.folder,), flags)
        )
        for name in INSTALLS:
            path = f"{home}/{name}"
            if (
                name in policy.reach.home_entries
                and self._rules[path] == READ
                and self._type(path) == stat.S_IFDIR
                and not _holds_mounts(path)
            ):
                earlier = (
                    [f"{lasting}/{name}"]
                    if beneath and self._type(f"{lasting}/{name}") == stat.S_IFDIR
                    else []
                )
                source = self._overlay(f"{plan.folder if plan.apart else lasting}/{name}", *earlier, path)
                self._given[path] = MountStep(path, "bind", (source,), flags)

    def _run(self) -> None:
        entries = [entry for entry in entries_of("/run") if entry.path not in _HIDDEN_IN_RUN]
        if self._policy.network.unix_sockets is True and not self._policy.sealed:
            shown = (entry.path for entry in entries if not self._is_barred(entry.path))
            self._rules = dict.fromkeys(shown, READ) | self._rules
        links = [(entry.name, os.readlink(entry)) for entry in entries if entry.is_symlink()]
        links = [link for link in links if not self._policy.sealed and f"/run/{link[0]}" not in self._rules]
        self._folder("/run", _OPEN, [*links, ("tmp", _OPEN)])

    def _tmp_folders(self) -> None:
        """Makes /tmp and /var/tmp writable and spares the host's, unless it is denied or granted."""
        policy, plan = self._policy, self._policy.home_plan
        flags = flags_for(policy.access(str(policy.spec.tmp)) | CHANGE)
        for path in TMP_FOLDERS:
            plain = not policy.access(path) & CHANGE and not self._is_barred(path)
            if not (plain and os.path.realpath(path) == path and os.path.isdir(path)):
                continue
            upper, earlier = (str(tmp_layer_files(Path(top), path)) for top in (plan.tmp_layer, plan.lasting))
            for folder in {upper, upper if plan.fresh else earlier}:
                with suppress(FileExistsError):
                    os.makedirs(folder)
                    os.chmod(folder, 0o1777)
            lowers = [earlier] * (plan.apart and not plan.fresh)
            # The kernel makes no overlay of a folder with mounts in it. Its entries are then shown singly.
            if policy.sealed or _holds_mounts(path):
                self._show(*(entry.path for entry in entries_of(path) if not policy.sealed))
                self._cover(
                    MountStep(path, "bind", (self._overlay(upper, *lowers) if lowers else upper,), flags)
                )
                continue
            # Nor does it take a layer that lies in another. The project's own overlay then stands for both.
            nested = lowers and inside(earlier, path)
            lowers = [self._overlay(earlier, path)] if nested else [*lowers, path]
            self._given[path] = MountStep(path, "bind", (self._overlay(upper, *lowers),), flags)

    def _is_barred(self, path: str) -> bool:
        return any(inside(path, top) for top in (*SERVICE_MANAGERS, *self._policy.denied))

    def _sockets(self, sockets: Iterable[bytes]) -> None:
        """A read-only mount does not stop a `connect`, so each socket that the host has now gets a rule."""
        policy = self._policy
        for path in (os.path.realpath(os.fsdecode(name)) for name in sockets):
            if policy.is_private(path) or inside(path, "/dev/shm") or not os.path.exists(path):
                continue
            if policy.network.unix_sockets is not True or self._is_barred(path):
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
                    top = self._stage("overlay", str(view.upper), f"{view.upper}.work", top)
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
        hidden = bool(around and around.at in self._bare)
        if (
            not kind
            or inside(path, "/proc")
            or not (around or path == "/")
            or (kind == stat.S_IFLNK and not hidden)
        ):
            return None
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
        if around and (around.at in self._bare or around.at in self._given):
            mount = mount._replace(flags=mount.flags | CREATE)
        elif around and not around.flags & READ_ONLY and not mount.flags & CREATE:
            # Renaming a folder above this mount would carry the mount away from its path, and leave that
            # path unguarded. A mount point cannot be renamed, so each folder in between becomes one.
            step, flags = around.at.rstrip("/"), around.flags & ~CREATE | OPTIONAL
            for name in mount.at[len(step) + 1 :].split("/")[:-1]:
                step = f"{step}/{name}"
                self._planned[step] = MountStep(step, "bind", (self._source(step),), flags)
        self._planned[mount.at] = mount


def _is_own(policy: Policy, path: str) -> bool:
    return inside(path, policy.private[0]) or inside(path, "/dev/shm")


def _holds_mounts(folder: str) -> bool:
    return any(inside(parent_of(mount.point), folder) for mount in kernel.mounts())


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
