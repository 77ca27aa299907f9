"""Large ignored folders in a copy that has another path, where no overlay can show them.

Their packages are linked one by one, read-only. What leads back to the project's sources (an editable
install, a workspace's link, a script's first line) is copied, and made to lead to the copy instead.
"""

import os
import re
import stat
from typing import Literal

_MOST_SMALL_ENTRIES, _MOST_SMALL_BYTES = 500, 32 << 20
_MOST_COPIED_BYTES = 1 << 20
_BUILD_FOLDERS = re.compile(r"_?build|dist|target|out|obj|coverage|cmake-build-.*|\.(next|nuxt|gradle|vite)")
_CACHE_FOLDERS = re.compile(r"__pycache__|\..*cache")
_PACKAGE_FOLDERS = re.compile(r"\.?bin|lib(64)?|(python|pypy)\d.*|site-packages|node_modules|@.*")
_PATH_FILES = re.compile(r".*\.(pth|egg-link)|_+editable_.*|pyvenv\.cfg|\.gitignore|\.package-lock\.json")

Treatment = Literal["link", "copy", "enter", "omit"]


def is_environment(folder: str) -> bool:
    return os.path.isfile(f"{folder}/pyvenv.cfg") and os.path.lexists(f"{folder}/bin/python")


def is_small(folder: str) -> bool:
    """Takes no longer for a huge folder than for one just over the limit."""
    folders, count, size = [folder], 0, 0
    try:
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    count, size = count + 1, size + entry.stat(follow_symlinks=False).st_size
                    if count > _MOST_SMALL_ENTRIES or size > _MOST_SMALL_BYTES or entry.name == "pyvenv.cfg":
                        return False
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
    except OSError:
        return False
    return True


def starts_empty(folder: str) -> bool:
    """A build must be able to write its output, which was made from the original's sources anyway."""
    name = os.path.basename(folder)
    built = _BUILD_FOLDERS.fullmatch(name) or _CACHE_FOLDERS.fullmatch(name)
    marked = any(os.path.exists(f"{folder}/{mark}") for mark in ("CACHEDIR.TAG", "CMakeCache.txt"))
    return bool(built or marked) and not is_environment(folder)


def treatment(folder: str, name: str, found: os.stat_result) -> Treatment:
    if stat.S_ISLNK(found.st_mode):
        return "copy"
    if stat.S_ISDIR(found.st_mode):
        if _CACHE_FOLDERS.fullmatch(name) or name.startswith(".vite"):
            return "omit"
        holds_packages = not folder.endswith(("/site-packages", "/node_modules"))
        entered = name.startswith(("@", ".bin")) or (
            holds_packages and (_PACKAGE_FOLDERS.fullmatch(name) or is_environment(f"{folder}/{name}"))
        )
        return "enter" if entered else "link"
    names_paths = _PATH_FILES.fullmatch(name) or folder.endswith(("/bin", "/.bin"))
    return "copy" if names_paths and found.st_size <= _MOST_COPIED_BYTES else "link"


def relocate(content: bytes, project: str, copy: str) -> bytes:
    whole_path = rb"(?<![\w./-])" + re.escape(os.fsencode(project)) + rb"(?![\w.-])"
    return content if b"\0" in content else re.sub(whole_path, lambda _: os.fsencode(copy), content)
