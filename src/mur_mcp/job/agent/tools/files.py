"""The file tools. The sandbox opens every file, so they are confined as processes are."""

import codecs
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import Field

from mur_mcp.errors import Refusal
from mur_mcp.job.agent.tools.text_edit import as_shown, replaced
from mur_mcp.job.session import Session
from mur_mcp.job.tool import REPLY_BYTES, A, Arguments, Tool, ToolFailure, typed_tool
from mur_mcp.sandbox import Sandbox

_EDITABLE_BYTES = 8 << 20
# As many as git looks at, to call a file binary.
_SNIFFED_BYTES = 8000


class _Read(Arguments):
    path: str
    offset: int = Field(default=0, ge=0, lt=2**62, description="Byte to start at")


class _Write(Arguments):
    path: str
    content: str


class _Edit(Arguments):
    path: str
    old_string: str = Field(min_length=1, description="Must occur exactly once")
    new_string: str


def file_tools(session: Session) -> list[Tool]:
    def threaded(work: Callable[[Sandbox, A], str]) -> Callable[[A], Awaitable[str]]:
        return lambda call: session.machine.in_thread(work, session.sandbox, call)

    return [
        typed_tool("read_file", "Read a text file.", _Read, threaded(_read)),
        typed_tool("write_file", "Create or replace a file.", _Write, threaded(_write), advances=True),
        typed_tool(
            "edit_file", "Replace one piece of text in a file.", _Edit, threaded(_edit), advances=True
        ),
    ]


def _require_text(start: bytes, path: str) -> None:
    if b"\0" in start[:_SNIFFED_BYTES]:
        raise ToolFailure(
            f"{path} holds NUL bytes, so it is binary or UTF-16; use a command such as od or iconv on it"
        )


def _read(sandbox: Sandbox, call: _Read) -> str:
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
        raise ToolFailure(
            f"resource_limit: max_file_size_bytes — {len(content)} bytes is over {limit}. Write less."
        )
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


def _write(sandbox: Sandbox, call: _Write) -> str:
    before, content = None, call.content.encode()
    with suppress(OSError, Refusal, ToolFailure):
        before = _whole(sandbox, call.path)
    _store(sandbox, call.path, content, before)
    said = f"Wrote {len(content)} bytes to {call.path}."
    if before and b"\r\n" in before and b"\n" in content and b"\r\n" not in content:
        said += " It had CRLF line endings, and now has LF; edit_file would have kept them."
    return said


def _edit(sandbox: Sandbox, call: _Edit) -> str:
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
