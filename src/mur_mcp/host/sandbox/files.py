"""Opening a file for a job from inside the server, under the policy that binds the job's processes."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

from mur_mcp.errors import Refusal, quoted
from mur_mcp.host.sandbox.landlock_rules import READ, READ_FILE
from mur_mcp.host.sandbox.policy import inside

Mode = Literal["r", "w"]

# In the server these would be the server's own: its environment, its descriptors, its terminal.
_NEVER = ("/proc", "/dev", "/sys")
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


def open_confined(cwd: Path, path: str, mode: Mode, rights: Callable[[str], int]) -> BinaryIO:
    """Checks the resolved path, then opens it without following a link, so that none can be swapped in."""
    real = os.path.realpath(cwd / path)
    verb, needed = ("read", READ_FILE) if mode == "r" else ("write", ~READ)
    refusal = Refusal(
        f"this capsule may not {verb} {quoted(real, 200)}",
        f"stay in the work folder; the operator can grant more with capabilities.filesystem.{verb}",
    )
    special = any(inside(real, tree) for tree in _NEVER) and not inside(real, "/dev/shm")
    if special or not rights(real) & needed:
        raise refusal
    folder = os.open("/", _FOLDER)
    try:
        for parent in reversed(Path(real).parents[:-1]):
            if mode == "w" and rights(str(parent)) & needed:
                with suppress(FileExistsError):
                    os.mkdir(parent.name, dir_fd=folder)
            outer, folder = folder, os.open(parent.name, _FOLDER, dir_fd=folder)
            os.close(outer)
        flags = os.O_RDONLY if mode == "r" else os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        descriptor = os.open(
            Path(real).name or ".", flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=folder
        )
    finally:
        os.close(folder)
    found = os.fstat(descriptor)
    # Root's jobs have no capabilities, so they cannot read other people's private files.
    foreign = os.geteuid() == 0 and found.st_uid != 0 and not found.st_mode & stat.S_IROTH and mode == "r"
    if foreign or not stat.S_ISREG(found.st_mode):
        os.close(descriptor)
        raise refusal if foreign else OSError(errno.EINVAL, "Not a regular file")
    return open(descriptor, "rb") if mode == "r" else open(descriptor, "wb")
