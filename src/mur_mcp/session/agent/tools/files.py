"""The file tools. The sandbox opens every file, so they are confined as processes are."""

import codecs
from collections.abc import Awaitable, Callable

from pydantic import Field

from mur_mcp.host import Sandbox
from mur_mcp.session.session import Session
from mur_mcp.session.tool import REPLY_BYTES, A, Arguments, Tool, ToolFailure, typed_tool

_EDITABLE_BYTES = 8 << 20


class Read(Arguments):
    path: str
    offset: int = Field(default=0, ge=0, lt=2**62, description="Byte to start at")


class Write(Arguments):
    path: str
    content: str


class Edit(Arguments):
    path: str
    old_string: str = Field(min_length=1, description="Must occur exactly once")
    new_string: str


def file_tools(session: Session) -> list[Tool]:
    def threaded(work: Callable[[Sandbox, A], str]) -> Callable[[A], Awaitable[str]]:
        return lambda call: session.machine.in_thread(work, session.sandbox, call)

    return [
        typed_tool("read_file", "Read a text file.", Read, threaded(_read)),
        typed_tool("write_file", "Create or replace a file.", Write, threaded(_write), advances=True),
        typed_tool("edit_file", "Replace one piece of text in a file.", Edit, threaded(_edit), advances=True),
    ]


def _read(sandbox: Sandbox, call: Read) -> str:
    with sandbox.open_file(call.path, "r") as file:
        file.seek(call.offset)
        data = file.read(REPLY_BYTES)
        more = bool(file.read(1))
    text, used = codecs.utf_8_decode(data, "replace", not more)
    return f"{text}\n[more follows: call again with offset {call.offset + used}]" if more else text


def _store(sandbox: Sandbox, path: str, content: bytes) -> None:
    limit = sandbox.spec.capabilities.resources.max_file_size_bytes
    if len(content) > limit:
        raise ToolFailure(
            f"resource_limit: max_file_size_bytes — {len(content)} bytes is over {limit}. Write less."
        )
    with sandbox.open_file(path, "w") as file:
        file.write(content)


def _write(sandbox: Sandbox, call: Write) -> str:
    _store(sandbox, call.path, content := call.content.encode())
    return f"Wrote {len(content)} bytes to {call.path}."


def _edit(sandbox: Sandbox, call: Edit) -> str:
    with sandbox.open_file(call.path, "r") as file:
        content = file.read(_EDITABLE_BYTES + 1)
    if len(content) > _EDITABLE_BYTES:
        raise ToolFailure(
            f"{call.path} is over {_EDITABLE_BYTES >> 20} MiB; change it with a command instead"
        )
    old = call.old_string.encode()
    if (count := content.count(old)) != 1:
        raise ToolFailure(
            f"old_string occurs {count} times in {call.path}; give text that occurs exactly once"
        )
    _store(sandbox, call.path, content.replace(old, call.new_string.encode()))
    return f"Edited {call.path}."
