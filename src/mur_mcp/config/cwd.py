"""Which folders a caller may hand to a job. A model picks one; it and its git folder become writable."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mur_mcp.config.home import BUNDLED, PACKAGE, Home
from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.files import real

_SYSTEM_TREES = (
    "/bin /boot /dev /etc /lib /lib32 /lib64 /libx32 /nix /opt /proc /run /sbin /snap /sys /usr /var "
    "/Applications /Library /System /private"
)
_TEMP_TREES = ("/tmp", "/var/tmp", "/var/folders")


def checked_cwd(cwd: str, home: Home, roots: Sequence[str] | None) -> Path:
    if not os.path.isabs(cwd) or "\0" in cwd:
        raise MurError("E-ARG-004", f"cwd {quoted(cwd)} is not an absolute path")
    try:
        path = Path(os.path.realpath(cwd, strict=True))
    except (FileNotFoundError, UnicodeError):
        raise MurError("E-ARG-004", f"cwd {quoted(cwd, 300)} does not exist") from None
    except OSError as error:
        raise MurError("E-ARG-004", f"cwd {quoted(cwd, 300)} cannot be opened: {error.strerror}") from None
    if re.search("[\ud800-\udfff]", cwd + str(path)):
        what = f"the path of cwd {quoted(cwd, 300)} is not UTF-8"
        raise MurError("E-ARG-004", what, "rename that folder, or the one that it links to")
    if not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        raise MurError("E-ARG-004", f"cwd {quoted(cwd, 300)} is not a folder that can be opened")
    require_allowed(path, home, roots)
    return path


def require_allowed(path: Path, home: Home, roots: Sequence[str] | None) -> None:
    # Not even `roots` opens the store: its records would no longer be ours alone.
    if _inside(path, home.root):
        raise Refusal(f"cwd {quoted(str(path), 300)} lies in $MUR_HOME", "pass a project folder")
    if roots is not None:
        if not any(_inside(path, Path(root).expanduser()) for root in roots):
            remedy = f"pass a folder in {', '.join(roots) or '(none)'}, or add it to roots in {home.config}"
            raise Refusal(f"cwd {quoted(str(path), 300)} lies outside `roots`", remedy)
    elif reason := why_forbidden(path):
        remedy = f"pass a project folder, or list this one under roots in {home.config}"
        raise Refusal(f"cwd {quoted(str(path), 300)} {reason}", remedy)


def _inside(path: Path, folder: Path) -> bool:
    # Without case, because the usual macOS file system has none.
    fold = str.lower if sys.platform == "darwin" else str
    return fold(os.path.join(path, "")).startswith(fold(os.path.join(os.path.realpath(folder), "")))


def why_forbidden(path: Path) -> str | None:
    """Why no model may pick this folder, unless `roots` lists it."""
    user = Path.home().resolve()
    if _inside(user, path):
        return "is the home folder or a parent of it"
    if any(_inside(path, own) for own in (PACKAGE, BUNDLED, Path(sys.prefix))):
        return "lies in the server's installed package"
    if _inside(path, user):
        top = path.parts[len(user.parts)]
        return f"lies in ~/{top}, which holds settings" if top[0] == "." or top.lower() == "library" else None
    if any(_inside(path, Path(tree)) for tree in (*_TEMP_TREES, tempfile.gettempdir())):
        return None
    trees = (tree for tree in _SYSTEM_TREES.split() if _inside(path, Path(tree)))
    return next((f"lies in the system tree {tree}" for tree in trees), None)


def git_folders(cwd: Path, home: Home, roots: Sequence[str] | None) -> tuple[Path, ...]:
    """The git folder that a commit needs, if it lies outside `cwd` in a repository that could be a `cwd`."""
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
    return real(file.parent / named)
