"""The folders that take a job's writes to overlaid ones."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from mur_mcp.records.folder import remove_tree
from mur_mcp.workspace.files import copy_file, in_git_folder, mode_of, walk_own
from mur_mcp.workspace.worktree import Worktree

# On a folder that was removed and made again, so that it hides the one beneath.
_OPAQUE = "user.overlay.opaque"


def prepare_layers(worktree: Worktree) -> None:
    """Each starts with what the followed jobs wrote to that folder, over an earlier attempt's."""
    for path, source in worktree.base.shared if worktree.base.remapped else ():
        layer = worktree.layer(path)
        layer.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            layer.chmod(source.stat().st_mode | 0o700)
        for _, owner in worktree.follows:
            if (followed := owner / layer.relative_to(worktree.owner)).is_dir():
                _lay_over(followed, layer)


def drop_git_layers(worktree: Worktree) -> None:
    for path, _ in worktree.base.shared:
        if in_git_folder(path):
            remove_tree(worktree.layer(path).parent)


def _lay_over(source: Path, layer: Path) -> None:
    for path, found in walk_own(source).items():
        given, made = source / path, layer / path
        is_folder = stat.S_ISDIR(found.st_mode)
        opaque = is_folder and _OPAQUE in os.listxattr(given)
        if made.is_symlink() or not made.is_dir():
            made.unlink(missing_ok=True)
        elif opaque or not is_folder:
            remove_tree(made)
        if is_folder:
            made.mkdir(exist_ok=True)
            made.chmod(mode_of(found) | 0o700)
            if opaque:
                os.setxattr(made, _OPAQUE, b"y")
        elif stat.S_ISREG(found.st_mode):
            copy_file(given, made, mode_of(found), found.st_mtime_ns)
        elif stat.S_ISLNK(found.st_mode):
            made.symlink_to(os.readlink(given))
        elif stat.S_ISCHR(found.st_mode):
            # The overlay's mark of a deletion.
            os.mknod(made, stat.S_IFCHR, 0)
