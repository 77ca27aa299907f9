"""The one way to lock a file, to replace one, and to walk a folder that a job made.

Locks are `flock`s, so the kernel frees them when their holder dies. We need them shared, on folders and on
descriptors that a child inherits, which the locking libraries do not offer.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from anyio import NoEventLoopError
from anyio.from_thread import check_cancelled

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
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
def folder_within(root: str | Path, path: str) -> Iterator[int]:
    """A descriptor of the folder at `path`, reached through no link, since a job may have planted one."""
    descriptor = os.open(root, FOLDER_FLAGS)
    try:
        for name in filter(None, path.split("/")):
            outer, descriptor = descriptor, os.open(name, FOLDER_FLAGS, dir_fd=descriptor)
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)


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
