"""Snapshots of a folder, and the scan that takes one.

A snapshot is a tree of listings in the content store, one for each folder, as in git. So two snapshots share
all that they agree on, and comparing them costs only what differs. Nothing here recurses or follows a link,
since a job chooses the depth and the links.
"""

import errno
import json
import os
import shutil
import stat
import sys
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Self

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.files import FOLDER_FLAGS, folder_within, holds_home
from mur_mcp.workspace.git import Checkout, Repository
from mur_mcp.workspace.store import Contents, Seen, checkpoint, open_file

LINK = stat.S_IFLNK | 0o777
FOLDER = stat.S_IFDIR | 0o755
# The kind of an entry that only stands for something whose content is not kept.
UNKEPT = 0o160000
# In the record of a job in place, the entry that holds the mode of the project's own folder.
TOP = "."
BLOCK_BYTES = 4096

_MOST_SMALL_ENTRIES, MOST_SMALL_BYTES = 500, 32 << 20
_MARK = attrgetter("st_ino", "st_ctime_ns", "st_mtime_ns", "st_size")
_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_turn, _TURN_SECS, _LONGEST_WAIT_SECS = threading.Lock(), 0.12, 1.5

Stats = dict[str, os.stat_result]


class Version(NamedTuple):
    """What is at a path. `content` names a file's content or a folder's listing, or is a link's target."""

    mode: int
    content: str = ""
    mtime_ns: int = 0
    size: int = 0
    # Extended attributes, set-id bits and an unusual owner, as JSON.
    attributes: str = ""

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.mode)


# By path, what is to be there.
Writes = dict[str, Version | None]


def is_file(entry: Version | None) -> bool:
    return entry is not None and entry.kind == stat.S_IFREG


def is_folder(entry: Version | None) -> bool:
    return entry is not None and entry.kind == stat.S_IFDIR


def alone(entry: Version | None) -> Version | None:
    """A folder without what is in it."""
    return entry._replace(content="") if entry and is_folder(entry) else entry


def same(first: Version | None, second: Version | None) -> bool:
    """Times do not count."""
    return (first and first[:2]) == (second and second[:2])


def same_with_attributes(first: Version | None, second: Version | None) -> bool:
    return same(first, second) and (first and first.attributes) == (second and second.attributes)


def mode_of(found: os.stat_result) -> int:
    """Without the set-id bits, which count as attributes and so never travel to or from a copy."""
    return LINK if stat.S_ISLNK(found.st_mode) else found.st_mode & ~0o7000


def attributes_of(path: str, found: os.stat_result) -> str:
    """What an edit in place would keep of a file, beside its mode. Empty for nearly all."""
    kept: dict[str, object] = {}
    if (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid()):
        kept["owner"] = found.st_uid, found.st_gid
    if found.st_mode & 0o7000:
        kept["bits"] = found.st_mode & 0o7000
    if sys.platform == "linux":
        with suppress(OSError):
            for name in os.listxattr(path, follow_symlinks=False):
                kept[name] = os.getxattr(path, name, follow_symlinks=False).hex()
    return as_attributes(kept)


def as_attributes(kept: Mapping[str, object]) -> str:
    return json.dumps(kept, sort_keys=True) if kept else ""


def parents(path: str) -> Iterator[str]:
    """Nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def is_among(path: str, paths: Container[str]) -> bool:
    """Whether it is one of them, or lies beneath one."""
    return path in paths or any(parent in paths for parent in parents(path))


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def within(folder: str, path: str) -> str:
    """`path` as it is called inside `folder`."""
    return path[len(folder) + 1 :] if folder else path


def in_git_folder(path: str) -> bool:
    return "/.git/" in f"/{path.lower()}/"


def read_listing(contents: Contents, name: str) -> dict[str, Version]:
    try:
        return (
            {key: Version(*entry) for key, entry in json.loads(contents.read(name)).items()} if name else {}
        )
    except (ValueError, TypeError, AttributeError):
        raise contents.damaged(name) from None


def add_listing(contents: Contents, listing: Mapping[str, Version]) -> str:
    """An empty one has the empty name."""
    text = json.dumps(listing, sort_keys=True, separators=(",", ":"))
    return contents.add_bytes(text.encode()) if listing else ""


class Snapshot:
    """A folder at one moment: each path's kind, mode and content. It never changes, and `id` names it."""

    def __init__(self, contents: Contents, id: str = "") -> None:
        self.contents, self.id = contents, id
        self._listings: dict[str, dict[str, Version]] = {}

    def at(self, path: str) -> Version | None:
        parent, _, name = path.rpartition("/")
        return self.names_in(parent).get(name)

    def names_in(self, folder: str) -> dict[str, Version]:
        """Empty for what is no folder."""
        if len(self._listings) > 256:
            self._listings.clear()
        if folder not in self._listings:
            known = next((each for each in parents(folder) if each in self._listings), "")
            listing = self._listings.get(known) or self._listing_of(Version(FOLDER, "" if known else self.id))
            for name in filter(None, within(known, folder).split("/")):
                self._listings[known] = listing
                known, listing = joined(known, name), self._listing_of(listing.get(name))
            self._listings[folder] = listing
        return self._listings[folder]

    def differences(self, other: str) -> Iterator[tuple[str, Version | None, Version | None]]:
        """Each entry that is not exactly the other snapshot's, parents first. The root comes as ""."""
        pending: list[tuple[str, Version | None, Version | None]]
        pending = [("", Version(FOLDER, self.id), Version(FOLDER, other))] if self.id != other else []
        while pending:
            path, old, new = pending.pop()
            yield path, old, new
            if (is_folder(old) or is_folder(new)) and UNKEPT not in (old and old.kind, new and new.kind):
                checkpoint()
                before, after = self._listing_of(old), self._listing_of(new)
                names = sorted((n for n in {*before, *after} if before.get(n) != after.get(n)), reverse=True)
                pending += [(joined(path, name), before.get(name), after.get(name)) for name in names]

    def edited(self, writes: Mapping[str, Version | None]) -> "Snapshot":
        """Missing folders are made. A folder that is given without a listing keeps what is in it."""
        by_folder: defaultdict[str, Writes] = defaultdict(dict)
        for path, entry in writes.items():
            folder, _, name = path.rpartition("/")
            by_folder[folder][name] = entry
        needed = {
            up for folder, new in by_folder.items() if any(new.values()) for up in parents(f"{folder}/")
        }
        listings = {"": dict(self.names_in(""))}
        for folder in sorted({"", *by_folder, *(up for each in by_folder for up in parents(each))}):
            parent, _, name = folder.rpartition("/")
            if folder:
                if not is_folder(listings.get(parent, {}).get(name)):
                    if folder not in needed:
                        continue
                    listings[parent][name] = Version(FOLDER)
                listings[folder] = self._listing_of(listings[parent][name])
            for name, entry in by_folder[folder].items():
                old = listings[folder].pop(name, None)
                if entry and old and is_folder(entry) and is_folder(old) and not entry.content:
                    entry = entry._replace(content=old.content)
                if entry:
                    listings[folder][name] = entry
        for folder in sorted(listings.keys() - {""}, reverse=True):
            parent, _, name = folder.rpartition("/")
            content = add_listing(self.contents, listings.pop(folder))
            listings[parent][name] = listings[parent][name]._replace(content=content)
        return Snapshot(self.contents, add_listing(self.contents, listings[""]))

    def _listing_of(self, entry: Version | None) -> dict[str, Version]:
        return read_listing(self.contents, entry.content) if entry and is_folder(entry) else {}


def reachable(contents: Contents, snapshots: Iterable[str]) -> set[str]:
    """The names of all that these snapshots hold. One from a cluster's node is only here in part."""
    files, listings, pending = set[str](), {""}, list(snapshots)
    while pending:
        if (name := pending.pop()) not in listings and contents.has(name):
            checkpoint()
            listings.add(name)
            entries = read_listing(contents, name).values()
            files.update(entry.content for entry in entries if is_file(entry))
            pending += [entry.content for entry in entries if is_folder(entry)]
    return files | listings


class Turns:
    """Threads that handle files at once fight for the interpreter's lock, so they take turns."""

    _waits = True

    def __enter__(self) -> Self:
        checkpoint()
        # One long wait is the last, so that a slow disk holds up nobody else.
        self._held = self._waits = self._waits and _turn.acquire(timeout=_LONGEST_WAIT_SECS)
        self._ends = time.monotonic() + _TURN_SECS
        return self

    def __exit__(self, *_: object) -> None:
        if self._held:
            _turn.release()
        self._held = False

    def pause(self, meanwhile: Callable[[], object] | None = None) -> None:
        """Lets the others go first, if this turn is over or there is something to wait for."""
        if meanwhile or time.monotonic() > self._ends:
            self.__exit__()
            meanwhile() if meanwhile else time.sleep(0.0001)
            self.__enter__()


def list_folder(folder: str) -> tuple[Stats, Stats]:
    """What is no folder in it, and its folders."""
    files, folders = {}, {}
    descriptor = os.open(folder, FOLDER_FLAGS)
    try:
        with os.scandir(descriptor) as entries:
            for entry in entries:
                try:
                    found = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if stat.S_ISDIR(found.st_mode):
                    folders[entry.name] = found
                else:
                    files[entry.name] = found
    finally:
        os.close(descriptor)
    return files, folders


def names_and_marks(files: Stats, others: Mapping[str, Version]) -> tuple[bytes, bytes]:
    """Equal to those of an earlier scan only if the folder's listing would be."""
    names = "/".join(files) + "\0" + json.dumps(others, sort_keys=True)
    return os.fsencode(names), array("q", map(hash, map(_MARK, files.values()))).tobytes()


def disk_size(files: Stats) -> int:
    """Of a folder and its files, as the quota counts them."""
    sizes = (found.st_size + -found.st_size % BLOCK_BYTES or BLOCK_BYTES for found in files.values())
    return BLOCK_BYTES + sum(sizes)


class Scanner:
    """Takes a snapshot of the folder `root`, and reads only what changed since the last scan of `tree`.

    Subclasses choose what is left out, and what stands for a folder that is not entered.
    """

    def __init__(self, contents: Contents, root: str | Path, tree: str) -> None:
        self.contents, self.root, self.tree = contents, str(root), tree
        self.size = 0
        self.unreadable: list[str] = []
        self._seen: dict[str, Seen] = {}
        self._news: dict[str, Seen | None] = {}
        self._started, self._room = time.time_ns(), shutil.disk_usage(contents.folder).free

    def scan(self, start: str = "") -> Snapshot:
        stack, listing = [self._scan_folder(start)], None
        with Turns() as turns:
            self._seen = self.contents.seen(self.tree)
            while stack:
                turns.pause()
                try:
                    stack.append(self._scan_folder(stack[-1].send(listing)))
                    listing = None
                except StopIteration as done:
                    stack.pop()
                    listing = done.value
        self._news |= {gone: None for gone in self._seen if not start or is_among(gone, (start,))}
        self.remember(self._news)
        if start:
            return Snapshot(self.contents).edited({start: Version(FOLDER, listing or "")})
        return Snapshot(self.contents, listing or "")

    def remember(self, news: dict[str, Seen | None]) -> None:
        self.contents.note_seen(self.tree, news)

    def listed(self, folder: str) -> tuple[Stats, Stats]:
        """Its files and links, and the names that `stand_in` is asked about."""
        return list_folder(f"{self.root}/{folder}")

    def stand_in(self, path: str, found: os.stat_result) -> Version:
        """What is recorded for a folder. Only one that stays a folder is entered."""
        return Version(mode_of(found))

    def read(self, path: str, found: os.stat_result, folder: int) -> Version | None:
        name = path.rpartition("/")[2]
        if stat.S_ISLNK(found.st_mode):
            return Version(LINK, os.readlink(name, dir_fd=folder))
        if not stat.S_ISREG(found.st_mode):
            return None
        # For the store and for one copy. Finding out by filling the disk would harm other work.
        self._room -= 2 * found.st_size
        if self._room < 0:
            what = f"{self.root} is too large to copy into the space that is free in {self.contents.folder}"
            raise MurError("E-STO-004", what, "free some, or move large files into an ignored folder")
        with open_file(name, folder) as file:
            return Version(mode_of(found), self.contents.add(file), found.st_mtime_ns, found.st_size)

    def unread(self, found: os.stat_result) -> Version | None:
        """What is recorded for something that may not be read."""
        return None

    def _scan_folder(self, folder: str) -> Generator[str, str | None, str | None]:
        """Yields each folder in it, to be sent that one's listing. Returns its own, or None if it is gone."""
        with self._unless_gone(folder):
            files, folders = self.listed(folder)
            others = {}
            for name, found in folders.items():
                entry = self.stand_in(path := joined(folder, name), found)
                if not is_folder(entry):
                    others[name] = entry
                elif (listing := (yield path)) is not None:
                    others[name] = entry._replace(content=listing)
                elif self.unreadable[-1:] == [path] and (entry_for := self.unread(found)):
                    others[name] = entry_for
            seen, now = self._seen.pop(folder, None), names_and_marks(files, others)
            if not seen or seen[2:] != now:
                with folder_within(self.root, folder) as opened:
                    self._news[folder] = seen = self._read_folder(folder, opened, files, others, seen, now)
            self.size += seen.size
            return seen.listing
        return None

    def _read_folder(
        self,
        folder: str,
        opened: int,
        files: Stats,
        others: dict[str, Version],
        seen: Seen | None,
        now: tuple[bytes, bytes],
    ) -> Seen:
        listing, marks, unchanged = dict(others), array("q", now[1]), {}
        if seen:
            known = zip(
                os.fsdecode(seen.names).partition("\0")[0].split("/"), array("q", seen.marks), strict=False
            )
            if names := {name for name, _ in set(known) & set(zip(files, marks, strict=True))}:
                unchanged = {n: e for n, e in read_listing(self.contents, seen.listing).items() if n in names}
        for number, (name, found) in enumerate(files.items()):
            if not (entry := unchanged.get(name)):
                with self._unless_gone(path := joined(folder, name)):
                    entry = self.read(path, found, opened)
                if self.unreadable[-1:] == [path]:
                    entry = self.unread(found)
                # It could be written again within the same tick of the file system's clock, unseen.
                tick_ns = 20_000_000 if found.st_ctime_ns % 1_000_000_000 else 2_000_000_000
                if not entry or entry.kind == UNKEPT or found.st_ctime_ns > self._started - tick_ns:
                    marks[number] = 0
            if entry:
                listing[name] = entry
        return Seen(add_listing(self.contents, listing), disk_size(files), now[0], marks.tobytes())

    @contextmanager
    def _unless_gone(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, PermissionError) and path:
                self.unreadable.append(path)
            elif error.errno not in _VANISHED or not path:
                raise


def is_environment(folder: str) -> bool:
    return os.path.isfile(f"{folder}/pyvenv.cfg") and os.path.lexists(f"{folder}/bin/python")


def _is_small(folder: str) -> bool:
    """Takes no longer for a huge folder than for one just over the limit."""
    folders, count, size = [folder], 0, 0
    with suppress(OSError):
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    count, size = count + 1, size + entry.stat(follow_symlinks=False).st_size
                    if count > _MOST_SMALL_ENTRIES or size > MOST_SMALL_BYTES or entry.name == "pyvenv.cfg":
                        return False
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        return True
    return False


class ProjectScanner(Scanner):
    """Scans a user's project. Git folders are left out, and large ignored folders are `UNKEPT`."""

    def __init__(self, contents: Contents, home: Home, project: Path, tree: str) -> None:
        super().__init__(contents, project, tree)
        # The folders in it that hold a `.git`, and those that git has been asked about. Its own is "".
        self.repositories = [""]
        self.checkouts: dict[str, Checkout] = {}
        # The outermost ignored paths, and the folders in which a new file would be ignored too.
        self.ignored: set[str] = set()
        self.wholly_ignored: set[str] = set()
        self.large: dict[str, int] = {}
        self._home, self.left_out = home, {str(home.root)}
        # Where the repository is the home folder, its ignored files are the user's logins.
        self._omits_ignored = holds_home(project)

    def listed(self, folder: str) -> tuple[Stats, Stats]:
        files, folders = super().listed(folder)
        if (".git" in files or ".git" in folders) and not is_among(folder, self.ignored):
            self.repositories += [folder] * bool(folder)
            files.pop(".git", None)
            folders.pop(".git", None)
        if self.must_ask_git(folder, files, folders):
            self.ask_git()
        for name in [name for name in folders if f"{self.root}/{joined(folder, name)}" in self.left_out]:
            del folders[name]
        if self._omits_ignored:
            for listing in (files, folders):
                for name in [name for name in listing if joined(folder, name) in self.ignored]:
                    del listing[name]
        return files, folders

    def must_ask_git(self, folder: str, files: Stats, folders: Stats) -> bool:
        return folder == self.repositories[-1]

    def ask_git(self) -> None:
        """Learns what is ignored in each repository that has been found since it was last asked."""
        for path in [path for path in self.repositories if path not in self.checkouts]:
            repository = Repository.for_copy(place := Path(self.root, path))
            if path and not (repository.exists and repository.top == place):
                self.repositories.remove(path)
                continue
            repository = repository if repository.top == place else Repository.absent(place)
            self.left_out.add(str(repository.common_dir))
            self.checkouts[path] = checkout = Checkout.of(repository)
            ignored, wholly = checkout.ignored(self.contents.folder)
            self.ignored |= {joined(path, each) for each in ignored}
            self.wholly_ignored |= {joined(path, each) for each in wholly}

    def stand_in(self, path: str, found: os.stat_result) -> Version:
        source = f"{self.root}/{path}"
        if path in self.wholly_ignored or is_environment(source):
            self.ignored.add(path)
            if path.isprintable() and not self._home.root.is_relative_to(source) and not _is_small(source):
                self.large[path] = mode_of(found)
                return Version(UNKEPT)
        return Version(mode_of(found))
