"""Replacing text as the model saw it, in a file whose other bytes must stay as they are."""

import re
from bisect import bisect_left
from itertools import accumulate

from mur_mcp.job.tool import ToolFailure

_UNREADABLE = "\ufffd"
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def as_shown(text: str) -> str:
    """One replacement character for each byte that `surrogateescape` found not to be UTF-8."""
    return _STRAY_BYTE.sub(_UNREADABLE, text)


def replaced(content: bytes, old: str, new: str) -> bytes:
    """A newline in `old` matches either line ending, and `new` gets the one that is used there."""
    text = content.decode("utf-8", "surrogateescape")
    start, end = _only_place(text, old)
    # Whoever writes a carriage return means it.
    if "\r" not in old + new:
        line_end = text.find("\n", start)
        line_end = text.rfind("\n") if line_end < 0 else line_end
        new = new.replace("\n", "\r\n") if line_end > 0 and text[line_end - 1] == "\r" else new
    new = _with_stray_bytes(new, text[start:end])
    if start == 0 and text.startswith("\ufeff") and not new.startswith("\ufeff"):
        new = f"\ufeff{new}"
    return (text[:start] + new + text[end:]).encode("utf-8", "surrogateescape")


def _only_place(text: str, old: str) -> tuple[int, int]:
    lines = [text] if "\r" in old and old in text else text.split("\r\n")
    if len(lines) > 1:
        old = old.replace("\r\n", "\n")
    plain = as_shown("\n".join(lines))
    start = plain.find(old)
    if start < 0:
        loosely = old.strip() and "".join(old.split()) in "".join(plain.split())
        hint = "it differs from the file in spaces, tabs or line breaks" if loosely else "read the file again"
        raise ToolFailure(f"old_string occurs 0 times; {hint}")
    if plain.find(old, start + 1) >= 0:
        count = max(2, plain.count(old))
        raise ToolFailure(f"old_string occurs {count} times; give text that occurs exactly once")
    # Where in `plain` a carriage return was left out.
    shortened = [after - 1 for after in accumulate(len(line) + 1 for line in lines[:-1])]
    end = start + len(old)
    return start + bisect_left(shortened, start), end + bisect_left(shortened, end)


def _with_stray_bytes(new: str, was: str) -> str:
    """Puts back the bytes that the model could only copy as replacement characters."""
    if _UNREADABLE not in new or not _STRAY_BYTE.search(was):
        return new
    originals, parts = re.findall("[\ufffd\udc80-\udcff]", was), new.split(_UNREADABLE)
    if len(originals) != len(parts) - 1:
        raise ToolFailure(
            f"each {_UNREADABLE} stands for a byte that is not UTF-8; copy all of old_string's, or none"
        )
    return "".join(part + original for part, original in zip(parts, [*originals, ""], strict=True))
