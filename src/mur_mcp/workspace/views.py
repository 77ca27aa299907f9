"""A change set file by file, for those who show it."""

import os
import stat
from dataclasses import dataclass
from typing import Literal

from mur_mcp.workspace.changes import Change, compared, is_binary, named
from mur_mcp.workspace.snapshot import LINK, Version, is_file, is_folder
from mur_mcp.workspace.store import Contents


@dataclass(frozen=True)
class Side:
    """What was at a path before or after. `content` names a file's content, or is a link's target."""

    kind: Literal["file", "link", "folder"]
    mode: int
    size: int
    content: str

    @classmethod
    def of(cls, entry: Version | None) -> "Side | None":
        if not entry:
            return None
        mode = stat.S_IMODE(entry.mode)
        return cls(
            "folder" if is_folder(entry) else "link" if entry.mode == LINK else "file",
            mode,
            entry.size,
            entry.content,
        )

    @property
    def entry(self) -> Version:
        kind = {"file": stat.S_IFREG, "link": stat.S_IFLNK, "folder": stat.S_IFDIR}[self.kind]
        return Version(kind | self.mode, self.content, size=self.size)


@dataclass(frozen=True)
class FileChange:
    """One path of a change set. For a rename, `before` is what was at `old_path`."""

    path: str
    old_path: str | None
    before: Side | None
    after: Side | None
    # Also set for a file that is too large to show.
    binary: bool
    added: int
    removed: int
    ignored: bool


def _binary_paths(changes: dict[str, Change], contents: Contents) -> set[str]:
    return {
        p
        for p, each in changes.items()
        if is_binary(each.before, contents) or is_binary(each.after, contents)
    }


def _line_counts(
    changes: dict[str, Change], binary: set[str], contents: Contents
) -> dict[str, tuple[str | None, int, int]]:
    """By path: where it was renamed from, and how many lines it gained and lost."""
    counts: dict[str, tuple[str | None, int, int]] = {}
    if text := {path: each for path, each in changes.items() if each.is_to_a_file and path not in binary}:
        with compared(text, contents) as compare:
            fields = iter(compare("--numstat", "-z").split("\0")[:-1])
        for line in fields:
            added, removed, path = line.split("\t", 2)
            old, path = (None, path) if path else (next(fields), next(fields))
            counts[path] = old, int(added.strip("-") or 0), int(removed.strip("-") or 0)
    gone = {each.before.content: p for p in binary if (each := changes[p]).before and not each.after}
    for path in sorted(binary):
        before, after, *_ = changes[path]
        if after and not before and after.content in gone:
            counts[path] = gone.pop(after.content), 0, 0
    return counts


def renames(changes: dict[str, Change], contents: Contents) -> dict[str, str]:
    """By new path, the old one."""
    counts = _line_counts(changes, _binary_paths(changes, contents), contents)
    return {path: old for path, (old, *_) in counts.items() if old}


def file_changes(changes: dict[str, Change], contents: Contents) -> list[FileChange]:
    changes = named(changes)
    binary = _binary_paths(changes, contents)
    counts, files = _line_counts(changes, binary, contents), []
    moved = {old for old, *_ in counts.values() if old and not changes[old].after}
    for path in sorted(changes.keys() - moved):
        old, added, removed = counts.get(path, (None, 0, 0))
        sides = Side.of(changes[old or path].before), Side.of(changes[path].after)
        files.append(FileChange(path, old, *sides, path in binary, added, removed, changes[path].ignored))
    return files


def hunks(file: FileChange, contents: Contents) -> bytes:
    """With no header. A link's text is its target."""
    sides = [None if not side or side.kind == "folder" else side.entry for side in (file.before, file.after)]
    if file.binary or not any(sides):
        return b""
    texts = (
        e if not e or is_file(e) else Version(stat.S_IFREG, contents.add_bytes(os.fsencode(e.content)))
        for e in sides
    )
    with compared({"file": Change(next(texts), next(texts))}, contents) as compare:
        _, start, rest = os.fsencode(compare("--patch")).partition(b"\n@@")
    return b"@@" + rest + b"\n" if start else b""
