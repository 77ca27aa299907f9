"""Lets a job remove a folder of its copy on which an overlay is mounted, as `rm -rf .venv` does.

The kernel refuses that where the folder is a mount point. In the server's own namespace it is none, and
removing it there detaches the mount.
"""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mur_mcp.files import folder_within
from mur_mcp.process.traps import TrappedCall
from mur_mcp.sandbox.policy import Bind, Overlay, View


def remove_overlay(views: Sequence[View], call: TrappedCall) -> int | None:
    """Answers a job's `rmdir`. All that is not an overlay in its copy is left to the kernel."""
    with suppress(OSError):
        path = call.path.rstrip("/")
        if not any(isinstance(view, Overlay) and view.at.name == os.path.basename(path) for view in views):
            return None
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            seen = Path(os.readlink(f"/proc/self/fd/{folder}"))
            is_mount = os.stat("..", dir_fd=folder).st_dev != os.fstat(folder).st_dev
            # A read-only mount is there to guard something.
            if not is_mount or os.fstatvfs(folder).f_flag & os.ST_RDONLY:
                return None
            if os.listdir(folder):
                return errno.ENOTEMPTY
        finally:
            os.close(folder)
        for copy in (view for view in views if isinstance(view, Bind) and view.at in seen.parents):
            with folder_within(copy.source, str(seen.relative_to(copy.at)).rpartition("/")[0]) as above:
                os.rmdir(seen.name, dir_fd=above)
                return 0
    return None
