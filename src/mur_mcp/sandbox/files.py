"""Opening a file for a job from inside the server, under the policy that binds the job's processes."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

from mur_mcp.errors import Refusal, quoted
from mur_mcp.sandbox.policy import CHANGE, READ_FILES, inside, parent_of

Mode = Literal["r", "w"]

# In the server these would be the server's own: its environment, its descriptors, its terminal.
_NEVER = ("/proc", "/dev", "/sys")
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_MOST_LINKS = 40


def open_confined(path: Path, mode: Mode, access: Callable[[str], int], root: int | None) -> BinaryIO:
    """Checks the resolved path, then opens it without following a link, so that none can be swapped in.

    Beneath the job's own `root` its mounts decide, and the policy only explains a failure.
    """
    real = os.path.realpath(path) if root is None else _resolved_beneath(root, path)
    verb, needed = ("read", READ_FILES) if mode == "r" else ("write", CHANGE)
    refusal = Refusal(
        f"this capsule may not {verb} {quoted(real, 200)}",
        f"stay in the work folder; the operator can grant more with capabilities.filesystem.{verb}",
    )

    def allowed(place: str) -> bool:
        return root is not None or bool(access(place) & needed)

    if not allowed(real) or (any(inside(real, tree) for tree in _NEVER) and not inside(real, "/dev/shm")):
        raise refusal
    try:
        descriptor = _open(root, Path(real), mode, allowed)
    except OSError:
        if access(real) & needed:
            raise
        raise refusal from None
    found = os.fstat(descriptor)
    # Root's jobs have no capabilities, so they cannot read other people's private files.
    foreign = os.geteuid() == 0 and found.st_uid != 0 and not found.st_mode & stat.S_IROTH and mode == "r"
    if foreign or not stat.S_ISREG(found.st_mode):
        os.close(descriptor)
        raise refusal if foreign else OSError(errno.EINVAL, "Not a regular file")
    return open(descriptor, "rb") if mode == "r" else open(descriptor, "wb")


def _open(root: int | None, path: Path, mode: Mode, allowed: Callable[[str], bool]) -> int:
    folder = os.open("/", _FOLDER) if root is None else os.dup(root)
    try:
        for parent in reversed(path.parents[:-1]):
            if mode == "w" and allowed(str(parent)):
                with suppress(FileExistsError):
                    os.mkdir(parent.name, dir_fd=folder)
            outer, folder = folder, os.open(parent.name, _FOLDER, dir_fd=folder)
            os.close(outer)
        flags = os.O_RDONLY if mode == "r" else os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        return os.open(path.name or ".", flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=folder)
    finally:
        os.close(folder)


def _resolved_beneath(root: int, path: Path) -> str:
    """As `realpath` would give for a process whose root that is."""
    resolved, parts, links = "/", str(path).split("/")[::-1], 0
    while parts:
        part = parts.pop()
        step = parent_of(resolved) if part == ".." else os.path.normpath(os.path.join(resolved, part))
        try:
            target = os.readlink(f".{step}", dir_fd=root)
        except OSError:
            resolved = step
            continue
        if (links := links + 1) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        resolved = "/" if target.startswith("/") else resolved
        parts += target.split("/")[::-1]
    return resolved
