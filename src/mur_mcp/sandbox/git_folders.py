"""The git folders that a commit needs, where they lie outside the job's own."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mur_mcp.config.cwd import checked_cwd
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError


def git_folders(cwd: Path, home: Home, roots: Sequence[str] | None) -> tuple[Path, ...]:
    """For a subfolder, linked worktree or submodule of a repository that could itself be a `cwd`."""
    top = next((folder for folder in (cwd, *cwd.parents) if os.path.lexists(folder / ".git")), None)
    with suppress(OSError, ValueError, MurError):
        if top and (folder := _common_folder(top)) and not folder.is_relative_to(cwd):
            for repository in (top, folder.parent if folder.name == ".git" else folder):
                checked_cwd(str(repository), home, roots)
            return (folder,)
    return ()


def _common_folder(top: Path) -> Path | None:
    """A job may have written `.git`, so it counts only if the folder that it names points back."""
    entry = top / ".git"
    if entry.is_symlink():
        return None
    if entry.is_dir():
        return entry if (entry / "HEAD").is_file() else None
    own = _named_in(entry, "gitdir: ")
    if (own / "commondir").exists():
        shared = _named_in(own / "commondir")
        return shared if _named_in(own / "gitdir") == entry and own.parent.parent == shared else None
    return own if _named_in(own / "config", "\tworktree = ") == top else None


def _named_in(file: Path, prefix: str = "") -> Path:
    if not file.is_file():
        raise FileNotFoundError(file)
    with file.open("rb") as opened:
        lines = os.fsdecode(opened.read(1 << 16)).splitlines()
    named = next((line.removeprefix(prefix) for line in lines if line.startswith(prefix)), "")
    return Path(os.path.realpath(file.parent / named))
