"""Listing, copying and storing files, without following a link or recursing: a job chooses both."""

import fcntl
import hashlib
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from anyio.from_thread import check_cancelled

LINK = stat.S_IFLNK | 0o777
FOLDER = stat.S_IFDIR | 0o755

_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW_FILE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_FICLONE = 0x40049409
_CHUNK_BYTES = 1 << 16
_FILE_MARK = attrgetter("st_ino", "st_ctime_ns", "st_mtime_ns", "st_size")
# Threads that list at once hand the interpreter's lock over at every file, and take several times as long.
_listing_turn = threading.Lock()


class Version(NamedTuple):
    """What is at a path. `content` names a file's blob, or is a link's target."""

    mode: int
    content: str = ""
    mtime_ns: int = 0


def same(first: Version | None, second: Version | None) -> bool:
    return (first and first[:2]) == (second and second[:2])


def is_file(version: Version | None) -> bool:
    return version is not None and stat.S_ISREG(version.mode)


def is_folder(version: Version | None) -> bool:
    return version is not None and stat.S_ISDIR(version.mode)


def mode_of(found: os.stat_result) -> int:
    """Without the set-id bits, which never travel."""
    return LINK if stat.S_ISLNK(found.st_mode) else found.st_mode & ~0o7000


def mark_of(found: os.stat_result) -> int:
    """Changes when a file or a link does. A folder's is its mode."""
    if stat.S_ISDIR(found.st_mode):
        return found.st_mode & ~0o7000
    return hash(_FILE_MARK(found))


def parents(path: str) -> Iterator[str]:
    """Nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def in_git_folder(path: str) -> bool:
    return "/.git/" in f"/{path.lower()}/"


def short_hash(*parts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:20]


@contextmanager
def _entries(folder: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    check_cancelled()
    with ExitStack() as stack:
        # Only for a moment, so that a slow disk holds up nobody else.
        if _listing_turn.acquire(timeout=0.2):
            stack.callback(_listing_turn.release)
        stack.callback(os.close, descriptor := os.open(folder, _FOLDER_FLAGS))
        yield stack.enter_context(os.scandir(descriptor))


def listing(folder: str) -> list[tuple[str, os.stat_result]]:
    found = []
    with _entries(folder) as entries:
        for entry in entries:
            try:
                found.append((entry.name, entry.stat(follow_symlinks=False)))
            except FileNotFoundError:
                continue
    return found


def walk_own(root: Path, marks: dict[str, int] | None = None) -> dict[str, os.stat_result]:
    """What lies beneath a folder of ours and differs from its mark, parents first.

    Marks are taken out as their paths are met. What a job closed to us is opened, and reported as it was.
    """
    root.chmod(root.stat().st_mode | 0o700)
    folders, differing, take_mark = [""], {}, ({} if marks is None else marks).pop
    while folders:
        prefix = folders.pop()
        with _entries(f"{root}/{prefix}") as entries:
            for entry in entries:
                path, found = prefix + entry.name, entry.stat(follow_symlinks=False)
                mark = take_mark(path, None)
                # Nearly all end here, and this loop is most of what a warm copy costs.
                if mark == hash(_FILE_MARK(found)):
                    continue
                needed = {stat.S_IFDIR: 0o700, stat.S_IFREG: 0o400}.get(stat.S_IFMT(found.st_mode), 0)
                if closed := needed & ~found.st_mode:
                    os.chmod(f"{root}/{path}", found.st_mode | needed)
                if closed or mark != mark_of(found):
                    differing[path] = found
                if stat.S_ISDIR(found.st_mode):
                    folders.append(f"{path}/")
    return differing


@contextmanager
def folder_within(root: Path, path: str) -> Iterator[int]:
    """A descriptor of the folder at `path`, reached through no link."""
    descriptor = os.open(root, _FOLDER_FLAGS)
    try:
        for name in filter(None, path.split("/")):
            outer, descriptor = descriptor, os.open(name, _FOLDER_FLAGS, dir_fd=descriptor)
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)


def open_file(path: str | Path, folder: int | None = None) -> BinaryIO:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FileNotFoundError(2, "Not a regular file", str(path))
    return open(descriptor, "rb", buffering=0)


def create_file(path: str | Path, folder: int | None = None) -> BinaryIO:
    return open(os.open(path, _NEW_FILE_FLAGS, 0o600, dir_fd=folder), "wb")


def copy_content(source: int, target: int) -> None:
    """By reflink, where the file system has it and the file is large enough to gain."""
    chunk = os.read(source, _CHUNK_BYTES)
    if len(chunk) == _CHUNK_BYTES and sys.platform == "linux":
        with suppress(OSError):
            fcntl.ioctl(target, _FICLONE, source)
            return
    while chunk:
        check_cancelled()
        chunk = chunk[os.write(target, chunk) :] or os.read(source, _CHUNK_BYTES)


@cache
def _clonefile() -> Callable[[bytes, bytes, int], int] | None:
    """macOS's reflink, which must make the target itself."""
    import ctypes

    return getattr(ctypes.CDLL(None), "clonefile", None)


def copy_file(source: str | Path, target: str | Path, mode: int, mtime_ns: int) -> os.stat_result:
    """Between folders of ours. On bare descriptors, which for a small file is half the system calls."""
    if (clonefile := _clonefile()) and clonefile(os.fsencode(source), os.fsencode(target), 0) == 0:
        os.chmod(target, stat.S_IMODE(mode))
        os.utime(target, ns=(mtime_ns, mtime_ns))
        return os.lstat(target)
    given = os.open(source, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        made = os.open(target, _NEW_FILE_FLAGS, 0o600)
        try:
            copy_content(given, made)
            os.fchmod(made, stat.S_IMODE(mode))
            os.utime(made, ns=(mtime_ns, mtime_ns))
            return os.fstat(made)
        finally:
            os.close(made)
    finally:
        os.close(given)


def write_whole(path: Path, content: bytes, *, durable: bool = False) -> None:
    """A reader, or a crash, finds the old content or the new."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with create_file(draft) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


class Blobs:
    """Files' contents by name. New ones go to `folder`; others may lie in the folders behind it."""

    def __init__(self, folder: Path, *behind: Path) -> None:
        self.folder, self._behind = folder, behind
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, name: str) -> str:
        own = f"{self.folder}/{name}"
        if not self._behind:
            return own
        return next(filter(os.path.exists, (own, *(f"{other}/{name}" for other in self._behind))), own)

    def read(self, name: str) -> bytes:
        return Path(self.path(name)).read_bytes()

    def add(self, source: BinaryIO) -> str:
        if os.fstat(source.fileno()).st_size < _CHUNK_BYTES:
            return self.add_bytes(source.read())
        draft = f"{self.folder}/.{os.urandom(8).hex()}"
        try:
            with create_file(draft) as file:
                copy_content(source.fileno(), file.fileno())
            # Of what was stored, since the source may be changing.
            with open(draft, "rb") as file:
                name = hashlib.file_digest(file, "sha256").hexdigest()
            os.rename(draft, f"{self.folder}/{name}")
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise
        return name

    def add_bytes(self, content: bytes) -> str:
        name = hashlib.sha256(content).hexdigest()
        if not os.path.exists(f"{self.folder}/{name}"):
            write_whole(self.folder / name, content)
        return name

    def add_unread(self, path: str, found: os.stat_result) -> str:
        """Takes the file itself, whatever its size. Only for one that nobody will write again."""
        name = short_hash(path, found.st_ino, found.st_mtime_ns, found.st_size)
        with suppress(FileExistsError):
            os.link(path, f"{self.folder}/{name}")
        return name

    def hold(self, name: str) -> None:
        """Makes a blob outlast the folder that it is in."""
        if (source := self.path(name)) != (own := f"{self.folder}/{name}"):
            try:
                os.link(source, own)
            except OSError:
                shutil.copyfile(source, own)

    def keep_only(self, names: set[str]) -> None:
        for name in set(os.listdir(self.folder)) - names:
            (self.folder / name).unlink()
