"""A job's own $HOME and $TMPDIR."""

import glob
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import anyio

from mur_mcp.process.kernel import process_identity
from mur_mcp.records.folder import remove_tree
from mur_mcp.sandbox.policy import SHORT_TMP, Policy, inside, parent_of

# `pip install --user` writes in these, so they are the job's own.
USER_INSTALLS = (".local/bin", ".local/lib")
_ABANDONED_SECS = 86400


def furnish_home(policy: Policy, *, mounted: bool = False) -> str:
    """Fills the job's home with the user's settings, and with links to what is not `mounted` in it."""
    home = str(policy.spec.home)
    # One that a job has used may hold links of its making, which must not be written through.
    if os.listdir(home):
        return home
    files = dict(policy.home_files)
    if not mounted and (packages := policy.home_entries.get(".local/lib")):
        for site in glob.glob("python*/site-packages", root_dir=packages):
            files[f".local/lib/{site}/user.pth"] = f"import site; site.addsitedir({f'{packages}/{site}'!a})\n"
    links: dict[str, str] = {}
    for name, target in policy.home_entries.items():
        linked = target != f"{policy.home}/{name}" if mounted else name not in USER_INSTALLS
        if linked and not any(inside(parent_of(name), above) for above in policy.home_entries):
            links[name] = target
    for name in (*files, *links):
        os.makedirs(os.path.dirname(f"{home}/{name}"), exist_ok=True)
    for name, text in files.items():
        with open(f"{home}/{name}", "wb", buffering=0) as file:
            file.write(os.fsencode(text))
    for name, target in links.items():
        with suppress(FileExistsError):
            os.symlink(target, f"{home}/{name}")
    return home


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
