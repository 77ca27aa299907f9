"""A project's lasting folder: the $HOME, caches and /tmp that its jobs find again, as a terminal would.

It lies in $MUR_HOME/mcp/homes, and only that project's jobs see it. They write in it while the server does,
so the server follows no link there.
"""

import glob
import json
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import anyio

from mur_mcp.errors import MurError
from mur_mcp.files import FOLDER_FLAGS, locked, replacing, try_lock, write_whole
from mur_mcp.records.folder import remove_tree
from mur_mcp.sandbox.defaults import INSTALLS
from mur_mcp.sandbox.policy import (
    CHANGE,
    TMP_FOLDERS,
    Policy,
    entries_of,
    is_tools,
    parent_of,
    tmp_layer_files,
)
from mur_mcp.sandbox.tool_settings import stamp

# Made beforehand, so that they last even for a job whose home takes no new names.
_USUAL_FOLDERS = (".cache", ".config", ".local/share", ".local/state", ".npm", ".cargo")
CACHES = (".cache", ".npm", ".m2", ".gradle", "Library")
_MOST_COPIED_CACHE_BYTES = 256 << 20
_MOST_NAMED, _MOST_LOOKED_AT = 8, 2000


class JobHome:
    """One job's use of its project's lasting folder: it furnishes $HOME before, and tidies it after.

    $HOME is the lasting home itself, unless the job writes apart or must see other files there than the
    project's other jobs. Then it is the job's own folder, which starts from the lasting one.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._plan, self._reach = policy, policy.home_plan, policy.reach
        self._top, self._shared = Path(self._plan.lasting), f"{self._plan.lasting}/home"
        self._held = ExitStack()
        # By the file system's clock, which is coarser than ours.
        self._started = 0
        self._alone = False
        # What was put in a home of the job's own: for it alone, and as links into the lasting one.
        self._placed: set[str] = set()
        self._linked: list[str] = []

    async def open(self, furnished: dict[str, object]) -> None:
        """`furnished` remembers each lasting home as it was last furnished, so that most jobs skip that."""
        plan = self._plan
        ready = plan.folder == self._shared and furnished.get(plan.lasting) == self._state()
        if ready and not self._policy.spec.grants.write and self._enter():
            self._uncover()
            return
        await anyio.to_thread.run_sync(self._prepare)
        if not plan.fresh:
            furnished[plan.lasting] = self._state()

    async def close(self) -> dict[str, Any]:
        """Tidies the home, and returns the fields of `Aftermath` that tell of it."""
        if self._plan.folder == self._shared or not self._started:
            return self._tidy() if self._started else {}
        left: dict[str, Any] = {}
        with anyio.CancelScope(shield=True):
            left |= await anyio.to_thread.run_sync(self._tidy)
        return left

    def _tidy(self) -> dict[str, Any]:
        plan, top, kept = self._plan, self._top, dict[str, str]()
        self._held.close()
        is_own = plan.folder != self._shared
        with suppress(OSError):
            os.chmod(plan.folder, 0o700) if is_own else None
            kept = self._sweep(plan.folder)
            if not is_own:
                # A job that ended earlier may have swept up what this one made.
                for batch in entries_of(f"{top}/kept"):
                    if batch.stat().st_ctime_ns >= self._started:
                        kept |= {entry.name: entry.path for entry in entries_of(batch.path)}
                is_own = bool(kept) and self._alone and _unused(top) and last_use(top) == self._started
            elif not plan.apart:
                self._hand_back()
        left: dict[str, Any] = {}
        if files := self._tmp_files():
            left = {"tmp_folder": tmp_layer_files(plan.tmp_layer), "tmp_files": files}
        return left | {"astray": self._astray(kept), "astray_is_own": is_own} if kept else left

    def _astray(self, kept: dict[str, str]) -> MurError:
        names = sorted(kept)[:_MOST_NAMED]
        what = f"{', '.join(f'~/{name}' for name in names)} did not reach your home folder"
        places = ", ".join(sorted({os.path.dirname(kept[name]) for name in names}))
        grants = json.dumps({"write": [f"{self._policy.home}/{name}" for name in names]})
        return MurError(
            "E-CAP-004", f"{what}, and is kept in {places}", f"to write there, pass grants: {grants}"
        )

    def _state(self) -> object:
        """Changes when the lasting home may need furnishing again."""
        names = (*self._reach.usual_entries, *self._reach.usual_files)
        stamps = (stamp(f"{self._shared}/{folder}") for folder in ("", *_folders_of(names)))
        return self._policy.defaults, self._policy.remaps, *stamps

    def _enter(self) -> bool:
        """False if the lasting folder is being removed, or is gone."""
        try:
            lock = self._held.enter_context(open(f"{self._top}/lock", "ab", buffering=0)).fileno()  # noqa: SIM115
            self._alone = try_lock(lock)
            if not (try_lock(lock, shared=True) and os.fstat(lock).st_nlink):
                return False
            os.utime(lock)
        except FileNotFoundError:
            return False
        self._started = os.fstat(lock).st_ctime_ns
        return True

    def _prepare(self) -> None:
        policy, plan, reach, own = self._policy, self._plan, self._reach, self._plan.folder
        self._top.mkdir(0o700, parents=True, exist_ok=True)
        while not self._enter():
            self._held.close()
            with suppress(FileNotFoundError), locked(self._top / "lock", shared=True):
                pass
            self._top.mkdir(0o700, parents=True, exist_ok=True)
        if not (plan.fresh or (self._top / "project").exists()):
            write_whole(self._top / "project", os.fsencode(policy.spec.project or ""))
        for path in policy.spec.grants.write:
            if policy.access(path) & CHANGE and parent_of(path) != policy.home and not os.path.lexists(path):
                os.makedirs(parent_of(path), exist_ok=True)
                Path(path).touch() if Path(path).suffix else os.makedirs(path, exist_ok=True)
        if not plan.fresh:
            self._furnish_shared()
            self._uncover()
        if own == self._shared:
            return
        is_new = not os.listdir(own)
        files = {
            name: text
            for name, text in reach.home_files.items()
            if plan.fresh or reach.usual_files[name] != text
        }
        entries = {name: path for name, path in reach.home_entries.items() if name not in plan.delivered}
        self._placed = self._furnish(own, entries, files, {}, mounted=plan.mounted) | set(plan.delivered)
        # A job that writes apart sees the lasting home through an overlay, or else gets a copy.
        if not plan.apart:
            self._link_into("")
        elif is_new and not (plan.fresh or plan.mounted):
            caches = [f"{self._shared}/{name}" for name in CACHES]
            self._copy(self._placed | set(CACHES if disk_size(*caches) > _MOST_COPIED_CACHE_BYTES else ()))
        if plan.frozen:
            os.chmod(own, 0o555)

    def _tmp_files(self) -> dict[str, str]:
        """The first few files written in /tmp and /var/tmp since the job began, with the host's paths."""
        found: dict[str, str] = {}
        pending = [(seen, str(tmp_layer_files(self._plan.tmp_layer, seen))) for seen in TMP_FOLDERS]
        entries = ((f"{seen}/{entry.name}", entry) for seen, place in pending for entry in entries_of(place))
        for _, (seen, entry) in zip(range(_MOST_LOOKED_AT), entries, strict=False):
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    pending.append((seen, entry.path))
                elif entry.is_file(follow_symlinks=False) and entry.stat().st_ctime_ns >= self._started:
                    found[seen] = entry.path
        return dict(list(found.items())[:_MOST_NAMED])

    def _furnish_shared(self) -> None:
        policy, record = self._policy, self._top / "settings.json"
        files = dict(self._reach.usual_files)
        # Without an overlay, Python is told where the user's own packages are.
        packages = "" if policy.remaps else f"{policy.home}/.local/lib"
        for site in glob.glob("python*/site-packages", root_dir=packages) if packages else ():
            files[f".local/lib/{site}/user.pth"] = f"import site; site.addsitedir({f'{packages}/{site}'!a})\n"
        with locked(self._top):
            os.makedirs(self._shared, 0o700, exist_ok=True)
            before = json.loads(record.read_bytes()) if record.exists() else {}
            entries = {name: f"{policy.home}/{name}" for name in self._reach.usual_entries}
            self._furnish(self._shared, entries, files, before, mounted=policy.remaps)
            if files != before:
                write_whole(record, json.dumps(files).encode())

    def _uncover(self) -> None:
        home, installs = self._policy.home, filter(self._reach.home_entries.__contains__, INSTALLS)
        layered = {"tmp": "/tmp", "var-tmp": "/var/tmp"} | {
            f"home/{name}": f"{home}/{name}" for name in installs
        }
        for upper, lower in layered.items() if self._policy.remaps else ():
            if entries_of(f"{self._top}/{upper}"):
                with suppress(OSError, RecursionError), _opened(self._top, upper) as folder:
                    _uncover_in(folder, lower)

    def _furnish(
        self,
        home: str,
        entries: dict[str, str],
        files: dict[str, str],
        before: dict[str, str],
        *,
        mounted: bool,
    ) -> set[str]:
        """Gives `home` the user's settings, and a link or a mount point for each of the user's entries.

        A setting is written only if it differs from `before`, so that a job's change to it lasts.
        """
        policy = self._policy
        # A link to the user's folder would leave the job's own installs no place, unless that may be written.
        linkable = (
            name
            for name in INSTALLS
            if home != self._shared and policy.access(f"{policy.home}/{name}") & CHANGE
        )
        names = entries.keys() - (set() if mounted else set(INSTALLS) - set(linkable))
        for name in (*_folders_of((*names, *files)), *_USUAL_FOLDERS * (home == self._shared)):
            if not stat.S_ISDIR(_mode(f"{home}/{name}")):
                with _opened(home, name, make=True):
                    pass
        for name in before.keys() - files.keys():
            _remove(home, name)
        for name, text in files.items():
            if before.get(name) != text or not os.path.lexists(f"{home}/{name}"):
                mode = 0o700 if text.startswith("#!") else 0o600
                with suppress(IsADirectoryError), _opened(home, os.path.dirname(name)) as folder:
                    write_whole(os.path.basename(name), os.fsencode(text), mode=mode, dir_fd=folder)
        for name in names:
            _stand_in(home, name, entries[name], mounted=mounted and entries[name] == f"{policy.home}/{name}")
        return {*names, *files}

    def _link_into(self, folder: str) -> None:
        """Links each name that the lasting home has, and the job's own lacks."""
        for entry in entries_of(f"{self._shared}/{folder}"):
            name = folder + entry.name
            if name in self._placed or not is_tools(name):
                continue
            if not (mode := _mode(own := f"{self._plan.folder}/{name}")):
                os.symlink(entry.path, own)
                self._linked.append(name)
            elif stat.S_ISDIR(mode) and entry.is_dir(follow_symlinks=False):
                self._link_into(f"{name}/")

    def _copy(self, left_out: set[str]) -> None:
        links = {}
        for path, folders, files, folder in os.fwalk(self._shared):
            above = f"{path}/"[len(self._shared) + 1 :]
            os.makedirs(target := f"{self._plan.folder}/{above}", exist_ok=True)
            folders[:] = [name for name in folders if is_tools(above + name) and above + name not in left_out]
            for name in (*folders, *(name for name in files if is_tools(above + name))):
                with suppress(OSError):
                    if stat.S_ISLNK(mode := os.lstat(name, dir_fd=folder).st_mode):
                        links[target + name] = os.readlink(name, dir_fd=folder)
                    elif stat.S_ISREG(mode):
                        source = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                        with open(source, "rb") as original, open(target + name, "xb") as copy:
                            shutil.copyfileobj(original, copy)
                            os.fchmod(copy.fileno(), stat.S_IMODE(mode))
        # Last, so that nothing is written through one.
        for path, text in links.items():
            with suppress(OSError):
                os.symlink(text, path)

    def _hand_back(self) -> None:
        """Brings into the lasting home what the job removed or made beside the links, and empties its own."""
        own = self._plan.folder
        for name in self._linked:
            if not os.path.islink(f"{own}/{name}"):
                _remove(self._shared, name)
        pending = [""]
        for folder in pending:
            for entry in entries_of(f"{own}/{folder}"):
                name = folder + entry.name
                if name in self._placed or (name in self._linked and entry.is_symlink()):
                    continue
                holds_ours = any(placed.startswith(f"{name}/") for placed in self._placed)
                if entry.is_dir(follow_symlinks=False) and (
                    holds_ours or os.path.isdir(f"{self._shared}/{name}")
                ):
                    pending.append(f"{name}/")
                elif is_tools(name):
                    with suppress(OSError), _opened(self._shared, folder, make=True) as target:
                        os.rename(entry.path, entry.name, dst_dir_fd=target)
        remove_tree(Path(own))
        os.makedirs(own, exist_ok=True)

    def _sweep(self, home: str) -> dict[str, str]:
        """Moves each plain name that a job made: to the user's home if it was granted, else to `kept`."""
        policy, kept, batch = self._policy, {}, ""
        for entry in entries_of(home):
            name, real = entry.name, f"{policy.home}/{entry.name}"
            if is_tools(name) and name not in self._plan.delivered:
                continue
            if _is_stand_in(entry.path, real):
                if name not in policy.defaults.names and not os.path.lexists(real):
                    _remove(home, name)
            elif name in self._plan.delivered and not os.path.lexists(real):
                shutil.move(entry.path, real, partial(shutil.copy2, follow_symlinks=False))
            else:
                (self._top / "kept").mkdir(exist_ok=True)
                batch = batch or tempfile.mkdtemp(prefix="", dir=self._top / "kept")
                with suppress(FileNotFoundError):
                    os.rename(entry.path, f"{batch}/{name}")
                    kept[name] = f"{batch}/{name}"
        return kept


@lru_cache(16)
def _folders_of(names: tuple[str, ...]) -> list[str]:
    return sorted({str(above) for name in names for above in Path(name).parents[:-1]})


def _mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0


@contextmanager
def _opened(top: str | Path, name: str | Path, *, make: bool = False) -> Iterator[int]:
    """A descriptor of a folder beneath `top`. With `make`, anything else in its way is renamed."""
    folder = os.open(top, FOLDER_FLAGS)
    try:
        for part in Path(name).parts:
            if make:
                with suppress(FileNotFoundError):
                    if not stat.S_ISDIR(os.lstat(part, dir_fd=folder).st_mode):
                        _set_aside(part, folder)
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=folder)
            outer, folder = folder, os.open(part, FOLDER_FLAGS, dir_fd=folder)
            os.close(outer)
        yield folder
    finally:
        os.close(folder)


def _set_aside(name: str, folder: int) -> None:
    os.rename(name, f".{name}.{os.urandom(3).hex()}", src_dir_fd=folder, dst_dir_fd=folder)


def _remove(top: str, name: str) -> None:
    above, last = os.path.split(name)
    with suppress(OSError, RecursionError), _opened(top, above) as folder:
        if not stat.S_ISDIR(os.lstat(last, dir_fd=folder).st_mode):
            os.unlink(last, dir_fd=folder)
            return
        # A mount point cannot be listed, and so is beyond rmtree.
        shutil.rmtree(last, dir_fd=folder, ignore_errors=True)
        os.rmdir(last, dir_fd=folder)


def _is_stand_in(path: str, target: str) -> bool:
    mode = _mode(path)
    return os.readlink(path) == target if stat.S_ISLNK(mode) else not stat.S_IMODE(mode)


def _stand_in(home: str, name: str, target: str, *, mounted: bool) -> None:
    """Makes a link to `target`, or a mount point, whose mode refuses each job that has no mount on it."""
    path, last = f"{home}/{name}", os.path.basename(name)
    mode, is_folder = _mode(path), stat.S_ISDIR(_mode(target))
    ours = bool(mode) and _is_stand_in(path, target)
    if mode and mounted and stat.S_ISDIR(mode) == is_folder and not stat.S_ISLNK(mode):
        return
    if mode and not mounted and (stat.S_ISLNK(mode) or not ours):
        return
    with suppress(FileExistsError), _opened(home, os.path.dirname(name)) as folder:
        if mode:
            _remove(home, name) if ours else _set_aside(last, folder)
        if not mounted:
            with replacing(last, dir_fd=folder) as draft:
                os.symlink(target, draft, dir_fd=folder)
        elif is_folder:
            os.mkdir(last, 0o755 if name in INSTALLS else 0, dir_fd=folder)
        else:
            os.close(os.open(last, os.O_CREAT | os.O_EXCL, 0, dir_fd=folder))


def _uncover_in(upper: int, lower: str) -> None:
    """The last write wins: a job's version of a file goes once the host has written a newer one."""
    for name in os.listdir(upper):
        with suppress(OSError):
            theirs, ours = os.lstat(f"{lower}/{name}"), os.lstat(name, dir_fd=upper)
            if stat.S_ISDIR(ours.st_mode) and stat.S_ISDIR(theirs.st_mode):
                with ExitStack() as stack:
                    stack.callback(os.close, inner := os.open(name, FOLDER_FLAGS, dir_fd=upper))
                    _uncover_in(inner, f"{lower}/{name}")
            elif theirs.st_ctime_ns > ours.st_ctime_ns:
                os.unlink(name, dir_fd=upper)


def _unused(top: Path) -> bool:
    with open(top / "lock", "ab") as lock:
        return try_lock(lock.fileno())


def last_use(top: Path) -> int:
    return (top / "lock").stat().st_ctime_ns


def disk_size(*paths: str | Path) -> int:
    """By du, which follows no link and goes to any depth."""
    listed = subprocess.run(["du", "-sk", *paths], capture_output=True, env={"PATH": os.defpath}).stdout
    return sum(int(line.split()[0]) for line in listed.splitlines() if line[:1].isdigit()) << 10
