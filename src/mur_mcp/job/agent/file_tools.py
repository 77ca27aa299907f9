"""The file tools. The sandbox opens every file, so they are confined as processes are.

An edit replaces text as the model saw it, and leaves the file's other bytes as they are.
"""

import codecs
import os
import re
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate

from pydantic import BaseModel, Field

from mur_mcp.errors import Refusal
from mur_mcp.job.agent.toolbox import REPLY_BYTES, Tool, ToolFailure, typed_tool
from mur_mcp.sandbox.sandbox import Sandbox

_EDITABLE_BYTES = 8 << 20
# As many as git looks at, to call a file binary.
_SNIFFED_BYTES = 8000


class _ReadFile(BaseModel):
    path: str
    offset: int = Field(default=0, ge=0, lt=2**62, description="Byte to start at")


class _WriteFile(BaseModel):
    path: str
    content: str


class _EditFile(BaseModel):
    path: str
    old_string: str = Field(min_length=1, description="Must occur exactly once")
    new_string: str


def file_tools(sandbox: Sandbox, in_thread: Callable[..., Awaitable[str]]) -> list[Tool]:
    read, write, edit = (partial(in_thread, work, sandbox) for work in (_read, _write, _edit))
    return [
        typed_tool("read_file", "Read a text file.", _ReadFile, read),
        typed_tool("write_file", "Create or replace a file.", _WriteFile, write, advances=True),
        typed_tool("edit_file", "Replace one piece of text in a file.", _EditFile, edit, advances=True),
    ]


def _require_text(start: bytes, path: str) -> None:
    if b"\0" in start[:_SNIFFED_BYTES]:
        raise ToolFailure(f"{path} holds NUL bytes, so it is binary or UTF-16; use od or iconv on it")


def _read(sandbox: Sandbox, call: _ReadFile) -> str:
    with sandbox.open_file(call.path, "r") as file:
        file.seek(call.offset)
        data = file.read(REPLY_BYTES)
        more, size = bool(file.read(1)), file.seek(0, os.SEEK_END)
    if not data:
        return f"[the file ends at byte {size}]" if size else "[the file is empty]"
    _require_text(b"" if call.offset else data, call.path)
    text, used = codecs.utf_8_decode(data, "surrogateescape", not more)
    text = as_shown(text)
    return f"{text}\n[more follows: call again with offset {call.offset + used}]" if more else text


def _store(sandbox: Sandbox, path: str, content: bytes, before: bytes | None) -> None:
    """Writes in place, which keeps the file's mode and its links. A full disk gets `before` back."""
    limit = sandbox.spec.capabilities.resources.max_file_size_bytes
    if len(content) > limit:
        raise ToolFailure(f"resource_limit: max_file_size_bytes — {len(content)} bytes is over {limit}")
    file = sandbox.open_file(path, "w")
    try:
        with file:
            file.write(content)
    except OSError:
        if before is not None:
            with sandbox.open_file(path, "w") as file:
                file.write(before)
        raise


def _whole(sandbox: Sandbox, path: str) -> bytes:
    with sandbox.open_file(path, "r") as file:
        content = file.read(_EDITABLE_BYTES + 1)
    if len(content) > _EDITABLE_BYTES:
        raise ToolFailure(f"{path} is over {_EDITABLE_BYTES >> 20} MiB; change it with a command instead")
    return content


def _write(sandbox: Sandbox, call: _WriteFile) -> str:
    before, content = None, call.content.encode()
    with suppress(OSError, Refusal, ToolFailure):
        before = _whole(sandbox, call.path)
    _store(sandbox, call.path, content, before)
    said = f"Wrote {len(content)} bytes to {call.path}."
    if before and b"\r\n" in before and b"\n" in content and b"\r\n" not in content:
        said += " It had CRLF line endings, and now has LF; edit_file would have kept them."
    return said


def _edit(sandbox: Sandbox, call: _EditFile) -> str:
    before = _whole(sandbox, call.path)
    try:
        content = replaced(before, call.old_string, call.new_string)
    except ToolFailure as failure:
        _require_text(before, call.path)
        raise ToolFailure(f"{call.path}: {failure}") from None
    if content == before:
        raise ToolFailure(f"{call.path}: old_string and new_string are the same, so nothing changed")
    _store(sandbox, call.path, content, before)
    return f"Edited {call.path}."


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
