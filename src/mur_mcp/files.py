"""The one way to lock a file, to replace one, and to walk a folder that a job made.

Locks are `flock`s, so the kernel frees them when their holder dies. We need them shared, on folders and on
descriptors that a child inherits, which the locking libraries do not offer.
"""

import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from anyio import NoEventLoopError
from anyio.from_thread import check_cancelled

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# To pass through a folder takes no right to list it, where the system has this flag.
_PASSING_FLAGS = FOLDER_FLAGS | getattr(os, "O_PATH", 0)
_LONGEST_PAUSE_SECS = 0.05


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Never waits, so the event loop may call it. Closing the descriptor frees the lock."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[None]:
    """Waits for a folder or a lock file. In one of anyio's worker threads, the wait can be cancelled."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o600)
    try:
        started = time.monotonic()
        while not try_lock(descriptor, shared=shared):
            with suppress(NoEventLoopError):
                check_cancelled()
            time.sleep(min(0.001 + (time.monotonic() - started) / 20, _LONGEST_PAUSE_SECS))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: str | Path, *, dir_fd: int | None = None) -> Iterator[str]:
    """Yields an unused name beside `path`. What the block makes under that name takes its place at once."""
    draft = os.path.join(os.path.dirname(path), f".mur-{os.urandom(8).hex()}")
    try:
        yield draft
        os.replace(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=dir_fd)
        raise


def write_whole(
    path: str | Path, content: bytes, *, mode: int = 0o600, dir_fd: int | None = None, durable: bool = False
) -> None:
    """A reader finds the old content or the new, never a part. `durable` makes that hold over a power cut."""
    with replacing(path, dir_fd=dir_fd) as draft:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=dir_fd)
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)


@contextmanager
def folder_within(root: str | Path, path: str, last_flags: int = FOLDER_FLAGS) -> Iterator[int]:
    """A descriptor of the folder at `path`, reached through no link, since a job may have planted one."""
    names = list(filter(None, path.split("/")))
    flags = [*[_PASSING_FLAGS] * len(names), last_flags]
    descriptor = os.open(root, flags[0])
    try:
        for name, flag in zip(names, flags[1:], strict=True):
            outer, descriptor = descriptor, os.open(name, flag, dir_fd=descriptor)
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)


def is_closed(mode: int) -> bool:
    """Whether it keeps the owner from reading a file, or from listing a folder and entering it."""
    needed = 0o500 if stat.S_ISDIR(mode) else 0o400 * stat.S_ISREG(mode)
    return mode & needed != needed


class Opener:
    """Opens the user's own files and folders in `roots` to the user, and closes them again as the block ends.

    A job runs as the user, so with `chmod` it could otherwise keep what it did from being read or taken back.
    """

    def __init__(self, *roots: Path) -> None:
        self._roots = sorted(map(str, roots))
        # By path, what was found there; and by inode, the mode that it is to have again.
        self.opened: dict[str, os.stat_result] = {}
        self._modes: dict[tuple[int, int], int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path, found in sorted(self.opened.items(), reverse=True):
            self._chmod(path, found, self.true_mode(found))

    def open(self, path: str, *, writable: bool = False) -> None:
        """Also the folders above it, which are made `writable` on request."""
        if root := next((each for each in self._roots if f"{path}/".startswith(f"{each}/")), None):
            names = path[len(root) :].split("/")
            with suppress(OSError):
                for depth in range(1, len(names) + 1):
                    found = os.lstat(place := root + "/".join(names[:depth]))
                    self._open(place, found, writable)

    def open_all(self, paths: list[str], is_wanted: Callable[[str, os.stat_result], bool]) -> bool:
        """All that is wanted at these paths and beneath them. Returns whether that opened any more."""
        pending, known = list(paths), len(self.opened)
        while pending:
            with suppress(OSError):
                if is_wanted(place := pending.pop(), found := os.lstat(place)):
                    self._open(place, found, False)
                    if stat.S_ISDIR(found.st_mode):
                        pending += [f"{place}/{name}" for name in os.listdir(place)]
        return len(self.opened) > known

    def close_to(self, path: str, mode: int | None) -> None:
        """For what the block has rewritten: the mode that it is to get at the end, if any."""
        self.opened.pop(path, None)
        if mode is not None:
            self.opened[path] = found = os.lstat(path)
            self._modes[found.st_dev, found.st_ino] = mode | found.st_mode & 0o7000

    def true_mode(self, found: os.stat_result) -> int:
        return self._modes.get((found.st_dev, found.st_ino), found.st_mode)

    def _open(self, path: str, found: os.stat_result, writable: bool) -> None:
        is_folder = stat.S_ISDIR(found.st_mode)
        is_needed = is_closed(found.st_mode) or (writable and is_folder and not found.st_mode & 0o200)
        if is_needed and self._chmod(path, found, found.st_mode | (0o700 if is_folder else 0o400)):
            self.opened[path], self._modes[found.st_dev, found.st_ino] = found, found.st_mode

    def _chmod(self, path: str, found: os.stat_result, mode: int) -> bool:
        """Through no link, and only if the file that was found is still there."""
        parent, name = os.path.split(path)
        # Python raises the last two for a link.
        with (
            suppress(OSError, ValueError, NotImplementedError),
            folder_within("/", parent, _PASSING_FLAGS) as folder,
        ):
            if os.path.samestat(os.lstat(name, dir_fd=folder), found) and found.st_uid == os.geteuid():
                os.chmod(name, stat.S_IMODE(mode), dir_fd=folder, follow_symlinks=False)
                return True
        return False


def real(path: str | Path) -> Path:
    """Unlike `Path.resolve` before Python 3.13, it does not raise for a link that leads to itself."""
    return Path(os.path.realpath(path))


def holds_home(folder: Path) -> bool:
    """Whether it is the user's home folder, or lies above it."""
    return real(Path.home()).is_relative_to(folder)


def entries(root: str | Path) -> Iterator[os.DirEntry[str]]:
    """Everything beneath `root`. Unlike os.walk it does not recurse, since a job chooses the depth."""
    folders = [str(root)]
    while folders:
        # Jobs add and remove files while we look.
        with suppress(OSError), os.scandir(folders.pop()) as listing:
            for entry in listing:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                yield entry


def stats_within(root: Path) -> Iterator[os.stat_result]:
    for entry in entries(root):
        with suppress(OSError):
            yield entry.stat(follow_symlinks=False)


def fingerprint(root: Path) -> int:
    """Changes when anything beneath `root` is written, added or removed."""
    return sum(hash((item.st_ino, item.st_ctime_ns, item.st_size)) for item in stats_within(root))
