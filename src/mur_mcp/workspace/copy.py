"""A copy of a project on disk, and the spare ones that wait for the next job."""

import os
import re
import stat
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.records.folder import remove_tree
from mur_mcp.workspace.snapshot import (
    LINK,
    Scanner,
    Snapshot,
    Stats,
    Turns,
    Version,
    add_listing,
    disk_size,
    is_file,
    is_folder,
    joined,
    list_folder,
    mode_of,
    names_and_marks,
    read_listing,
)
from mur_mcp.workspace.store import LARGE_BYTES, Contents, Seen, projects_folder, short_hash

# An overlay sets it on a folder that was removed and made again, so that it hides the one beneath.
OPAQUE = "user.overlay.opaque"
_BATCH_FILES, _BATCH_FOLDERS, _WORTH_A_PROCESS = 4000, 500, 400
_LONGEST_SPARE_NS = 14 * 86400 * 10**9


class Copy(Scanner):
    """A folder of ours that a job works in: `check_out` fills it, and `scan` finds what the job made of it.

    It is scanned only once the job is gone, so it may open what the job closed and take files without
    copying.
    """

    def __init__(self, contents: Contents, root: Path, tree: str) -> None:
        super().__init__(contents, root, tree)
        # What a scan found to be not as it was given, though its content may be.
        self.touched: list[str] = []

    def remember(self, news: dict[str, Seen | None]) -> None:
        """Only `check_out` vouches for files, so a scan that is repeated finds the same ones touched."""

    def listed(self, folder: str) -> tuple[Stats, Stats]:
        if not folder:
            self._reset_folder("", os.lstat(self.root))
        return super().listed(folder)

    def stand_in(self, path: str, found: os.stat_result) -> Version:
        if self._reset_folder(path, found):
            self.touched.append(path)
        return Version(mode_of(found))

    def read(self, path: str, found: os.stat_result, folder: int) -> Version | None:
        place = f"{self.root}/{path}"
        self.touched.append(path)
        if stat.S_ISLNK(found.st_mode):
            return Version(LINK, os.readlink(place))
        if not stat.S_ISREG(found.st_mode):
            # Git would wait for ever at a pipe called .gitignore.
            os.unlink(place)
            return None
        if not found.st_mode & stat.S_IRUSR:
            os.chmod(place, found.st_mode | stat.S_IRUSR)
        return Version(mode_of(found), self.take(place), found.st_mtime_ns, found.st_size)

    def take(self, place: str) -> str:
        return self.contents.take(place)

    def check_out(self, held: Snapshot, wanted: Snapshot, stale: Iterable[str] = ()) -> None:
        """Changes the folder from `held` to `wanted`. The `stale` paths are written afresh in any case."""
        held = held.edited({path: e._replace(mtime_ns=-1) for path in stale if (e := held.at(path))})
        pending, modes = [("", held.id, wanted.id)], []
        news: dict[str, Seen | None] = {}
        # Small files are written in batches, and their folders are looked at once that is done.
        small, filled = dict[str, Version](), dict[str, dict[str, Version]]()
        with Turns() as turns:
            while pending:
                turns.pause()
                folder, before, after = pending.pop()
                old, filled[folder] = read_listing(self.contents, before), read_listing(self.contents, after)
                for path, was, entry in self._cleared(folder, old, filled[folder]):
                    if was and is_folder(was) and is_folder(entry):
                        os.chmod(f"{self.root}/{path}", 0o700)
                    elif is_file(entry) and entry.size < LARGE_BYTES:
                        small[path] = entry
                    else:
                        self.make(path, entry)
                    if is_folder(entry):
                        pending.append((path, was.content if was and is_folder(was) else "", entry.content))
                        modes.append((path, entry.mode))
                if len(small) >= _BATCH_FILES or len(filled) >= _BATCH_FOLDERS or not pending:
                    self._make_all(small, turns)
                    news |= {each: self._seen_now(each, listing) for each, listing in filled.items()}
                    small, filled = {}, {}
        # Last, since a folder may be read-only.
        for path, mode in reversed(modes):
            os.chmod(f"{self.root}/{path}", stat.S_IMODE(mode))
        self.contents.note_seen(self.tree, news if self.tree else {})

    def _cleared(
        self, folder: str, old: dict[str, Version], new: dict[str, Version]
    ) -> list[tuple[str, Version | None, Version]]:
        """Removes what is to go or be replaced. Returns each path that is to change, with both versions."""
        for name, entry in old.items():
            if entry != new.get(name) and not (is_folder(entry) and is_folder(new.get(name))):
                place = Path(self.root, folder, name)
                remove_tree(place) if is_folder(entry) else place.unlink()
        return [
            (joined(folder, name), old.get(name), each) for name, each in new.items() if each != old.get(name)
        ]

    def _make_all(self, files: dict[str, Version], turns: Turns) -> None:
        if len(files) < _WORTH_A_PROCESS:
            for path, entry in files.items():
                self.make(path, entry)
            return
        orders = [
            (each.content, f"{self.root}/{path}", stat.S_IMODE(each.mode), each.mtime_ns)
            for path, each in files.items()
        ]
        turns.pause(partial(self.contents.write_many, orders))

    def _seen_now(self, folder: str, listing: dict[str, Version]) -> Seen:
        files = list_folder(f"{self.root}/{folder}")[0]
        folders = {name: entry for name, entry in listing.items() if is_folder(entry)}
        return Seen(add_listing(self.contents, listing), disk_size(files), *names_and_marks(files, folders))

    def make(self, path: str, entry: Version) -> None:
        place = f"{self.root}/{path}"
        if is_folder(entry):
            os.mkdir(place, 0o700)
        elif entry.mode == LINK:
            os.symlink(entry.content, place)
        else:
            self.contents.write(entry.content, place)
            os.chmod(place, stat.S_IMODE(entry.mode))
            # With its time, so that builds and caches in the ignored folders stay valid.
            os.utime(place, ns=(entry.mtime_ns, entry.mtime_ns))

    def relocated(self, snapshot: Snapshot, paths: Collection[str], project: Path) -> Snapshot:
        """The snapshot with those files and links leading to this copy, where they named the project."""
        whole_path = re.compile(rb"(?<![\w./-])" + re.escape(os.fsencode(project)) + rb"(?![\w.-])")

        def moved(text: bytes) -> bytes:
            return text if b"\0" in text else whole_path.sub(lambda _: os.fsencode(self.root), text)

        writes = {}
        for path in paths:
            if (entry := snapshot.at(path)) and entry.mode == LINK:
                writes[path] = Version(LINK, os.fsdecode(moved(os.fsencode(entry.content))))
            elif entry:
                content = self.contents.add_bytes(moved(self.contents.read(entry.content)))
                # A time of its own, or Python would trust what a followed job compiled for its own copy.
                seconds = max(0, entry.mtime_ns // 10**9 - 1 - int(short_hash(self.root, path), 16) % 10**6)
                writes[path] = entry._replace(content=content, mtime_ns=seconds * 10**9)
        return snapshot.edited(writes)

    def _reset_folder(self, path: str, found: os.stat_result) -> bool:
        """Takes off what a snapshot does not hold, lest it reach the next job. Returns whether it had to."""
        place, closed = f"{self.root}/{path}", found.st_mode & 0o7700 != 0o700
        if closed or not path:
            os.chmod(place, mode_of(found) | 0o700 if path else 0o755)
        if found.st_gid != os.getegid() and sys.platform == "linux":
            with suppress(OSError):
                os.chown(place, -1, os.getegid())
        with suppress(OSError):
            for name in os.listxattr(place) if sys.platform == "linux" else ():
                if name.startswith(("user.", "system.posix_acl")):
                    os.removexattr(place, name)
        return closed


class Layer(Copy):
    """The upper folder of an overlay, which takes a job's writes and deletions in a shared folder.

    It is filled once and scanned once, so it has no `tree` under which its files' marks are kept.
    """

    def __init__(self, contents: Contents, root: Path, *, unread: bool = False) -> None:
        super().__init__(contents, root, "")
        # For a build's output, which can be huge and is never compared or applied.
        self._unread = unread

    def stand_in(self, path: str, found: os.stat_result) -> Version:
        os.chmod(place := f"{self.root}/{path}", mode := mode_of(found) | 0o700)
        return Version(mode, attributes=OPAQUE * (sys.platform == "linux" and OPAQUE in os.listxattr(place)))

    def read(self, path: str, found: os.stat_result, folder: int) -> Version | None:
        return Version(stat.S_IFCHR) if stat.S_ISCHR(found.st_mode) else super().read(path, found, folder)

    def take(self, place: str) -> str:
        return self.contents.take(place, unread=self._unread)

    def make(self, path: str, entry: Version) -> None:
        if entry.kind == stat.S_IFCHR:
            os.mknod(f"{self.root}/{path}", stat.S_IFCHR, 0)
            return
        super().make(path, entry)
        if entry.attributes and sys.platform == "linux":
            os.setxattr(f"{self.root}/{path}", OPAQUE, b"y")


def stacked(lower: Snapshot, upper: Snapshot) -> Snapshot:
    """One layer that has the effect of two."""
    if not lower.id:
        return upper
    writes = {}
    for path, _, entry in Snapshot(upper.contents).differences(upper.id):
        if path and entry and is_folder(entry) and not entry.attributes and (old := lower.at(path)):
            hides = old.attributes if is_folder(old) else OPAQUE
            writes[path] = entry._replace(content="", attributes=hides)
        elif path and entry:
            writes[path] = entry
    return lower.edited(writes)


def take_spare(contents: Contents, root: Path) -> tuple[str, Snapshot]:
    """Puts the copy that was used last at `root`, or an empty folder. Returns its name, and what it holds."""
    for spare in sorted(contents.folder.glob("spares/*"), reverse=True):
        with suppress(FileNotFoundError):
            spare.rename(root)
            tree, snapshot = spare.name.split("-")[2:]
            return tree, Snapshot(contents, snapshot)
    return new_copy(contents, root)


def new_copy(contents: Contents, root: Path) -> tuple[str, Snapshot]:
    remove_tree(root)
    root.mkdir(parents=True)
    return f"copy {os.urandom(8).hex()}", Snapshot(contents)


def give_spare(copy: Copy, held: Snapshot, size: int) -> None:
    (spares := copy.contents.folder / "spares").mkdir(exist_ok=True)
    os.rename(copy.root, spares / f"{time.time_ns()}-{size}-{copy.tree}-{held.id}")


def trim_spares(home: Home, most_bytes: int) -> None:
    """Keeps the newest that fit. A project's first counts twice, for the contents that it holds."""
    total, counted, now = 0, set(), time.time_ns()
    for spare in sorted(projects_folder(home).glob("*/spares/*"), key=lambda spare: spare.name, reverse=True):
        given_at, size = map(int, spare.name.split("-")[:2])
        size *= 1 if spare.parent in counted else 2
        if total + size <= most_bytes and now - given_at < _LONGEST_SPARE_NS:
            total += size
            counted.add(spare.parent)
            continue
        with suppress(FileNotFoundError):
            remove_tree(spare.rename(projects_folder(home) / f"{spare.name}.unwanted"))
