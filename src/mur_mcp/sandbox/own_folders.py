"""A job's $TMPDIR, for a back end that cannot show one folder at another's path."""

import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import anyio

from mur_mcp.process.kernel import process_identity
from mur_mcp.records.folder import remove_tree
from mur_mcp.sandbox.policy import SHORT_TMP, Policy

_ABANDONED_SECS = 86400


class ShortTmp:
    """A $TMPDIR whose real path leaves room for a socket's name. The job's `tmp` links to it meanwhile."""

    def __init__(self, policy: Policy) -> None:
        self._usual = self.path = str(policy.spec.tmp)
        # Where none can be made safely, the long path must do.
        with suppress(OSError):
            with suppress(FileExistsError):
                os.mkdir(SHORT_TMP, 0o700)
            if _is_ours(SHORT_TMP):
                os.unlink(self._usual) if os.path.islink(self._usual) else os.rmdir(self._usual)
                self.path = tempfile.mkdtemp(prefix=f"{os.getpid():x}.", dir=SHORT_TMP)
                os.symlink(self.path, self._usual)
        if self.path == self._usual:
            os.makedirs(self.path, exist_ok=True)

    async def remove(self) -> None:
        if self.path != self._usual:
            try:
                os.rmdir(self.path)
            except OSError:
                await anyio.to_thread.run_sync(remove_tree, Path(self.path))
            with suppress(OSError):
                os.unlink(self._usual)
                os.mkdir(self._usual)


async def sweep_short_tmp() -> None:
    """Removes those of servers that were killed."""
    with suppress(OSError, ValueError):
        for name in os.listdir(SHORT_TMP) if _is_ours(SHORT_TMP) else ():
            # A server in another pid namespace may share the folder, so a missing pid is not proof enough.
            old = time.time() - os.lstat(f"{SHORT_TMP}/{name}").st_mtime > _ABANDONED_SECS
            if old and not process_identity(int(name.partition(".")[0], 16)):
                await anyio.to_thread.run_sync(remove_tree, Path(SHORT_TMP, name))


def _is_ours(folder: str) -> bool:
    found = os.lstat(folder)
    return (found.st_uid, found.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700)
