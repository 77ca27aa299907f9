"""A TMPDIR short enough to hold a Unix socket, however deep $MUR_HOME is."""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

# Leaves room for the names that programs give their sockets, within the kernel's 104 to 108 bytes.
_LONGEST = 68


def short_path(tmp: Path) -> str:
    """Through a link to the folder of runs. Where none can be made safely, the long path must do."""
    if len(os.fsencode(tmp)) <= _LONGEST:
        return str(tmp)
    runs, *rest = str(tmp).rsplit("/", 3)
    links = f"/tmp/mur-{os.getuid()}"
    link = f"{links}/{hashlib.sha256(os.fsencode(runs)).hexdigest()[:10]}"
    with suppress(OSError):
        if not os.path.lexists(links):
            os.makedirs(links, 0o700, exist_ok=True)
        found = os.lstat(links)
        if (found.st_uid, found.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700):
            if not os.path.lexists(link):
                _add_link(Path(link), runs)
            if os.readlink(link) == runs:
                return "/".join([link, *rest])
    return str(tmp)


def _add_link(link: Path, target: str) -> None:
    for old in link.parent.iterdir():
        if not old.exists():
            old.unlink(missing_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(target)
