"""Finding our files on disk. One that is nearly named right is found too, to be refused and not ignored."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from mur_mcp.errors import MurError, quoted

WORD = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
NAME = re.compile(WORD)


def names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(folder))
    return []


@cache
def _spellings(file_name: str) -> re.Pattern[str]:
    """Other letter cases, .yml, and the endings that editors add."""
    return re.compile(rf" *{file_name.removesuffix('.yaml')}(\.ya?ml)+(\.txt)? *", re.IGNORECASE)


def _misnamed(wanted: Path) -> Path | None:
    spellings = _spellings(wanted.name)
    for name in names_in(wanted.parent):
        if name != wanted.name and spellings.fullmatch(name):
            # The usual macOS file system has no letter case.
            with suppress(OSError):
                if wanted.samefile(wanted.with_name(name)):
                    continue
            return wanted.with_name(name)
    return None


def refuse_misnamed(wanted: Path) -> None:
    if found := _misnamed(wanted):
        verb = "merge it into" if os.path.lexists(wanted) else "rename it to"
        raise MurError("E-MAN-002", f"is not read: only {wanted.name} is", f"{verb} {wanted}", found.name)


def refuse_bad_folder_name(folder: Path) -> None:
    if not NAME.fullmatch(folder.name):
        what = f"the folder {quoted(folder.name)} is not named with letters, digits, '.', '_' and '-' alone"
        raise MurError("E-MAN-003", what, f"rename it in {folder.parent}, to at most 64 of those")


def files_named(file_name: str, folder: Path, name: str | None) -> Iterator[Path]:
    """`folder/NAME/file_name` for each NAME, or the one given, where that file is or is meant to be."""
    for each in [name] if name and NAME.fullmatch(name) else names_in(folder):
        if name in (None, each) and not each.startswith("."):
            file = folder / each / file_name
            if os.path.lexists(file) or _misnamed(file):
                yield file


def unread_files(file_name: str, folder: Path) -> Iterator[Path]:
    """YAML in one of $MUR_HOME's own folders that no entry is made from."""
    for each in (folder / name for name in names_in(folder) if not name.startswith(".")):
        names = [] if os.path.lexists(each / file_name) or _misnamed(each / file_name) else names_in(each)
        for path in (each, *(each / name for name in names)):
            if path.suffix.lower() in (".yaml", ".yml") and os.path.isfile(path):
                yield path
