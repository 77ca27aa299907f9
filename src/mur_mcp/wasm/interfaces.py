"""The interfaces that we call and serve. Their WIT is in wit/."""

import os
import re
from pathlib import Path
from typing import BinaryIO, Literal

from mur_mcp.errors import MurError

Role = Literal["tool", "script", "hook"]

EXPORTS: dict[Role, tuple[str, ...]] = {
    "tool": ("murmur:tool/run@0.2.0", "murmur:tool/run@0.1.0"),
    "script": ("murmur:capsule/run@0.1.0",),
    "hook": ("murmur:hook/lifecycle@0.5.0",),
}
IMPORTS = {
    "murmur:tool-registry/invoke@0.1.0": ("invoke",),
    "murmur:tool-registry/invoke@0.2.0": ("invoke",),
    "murmur:task/task@0.1.0": ("request-input",),
    "murmur:text/chunks@0.1.0": ("emit-chunk", "emit-thinking-chunk"),
}

_COMPONENT_HEADER = b"\0asm\x0d\0\x01\0"
_EXPORT_SECTION = b"\x0b"


def _leb128(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 35, 7):
        byte = int.from_bytes(file.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def require_hook_version(path: Path) -> None:
    """Reads only the export section, so that a dispatch need not wait for a compile."""
    found: list[bytes] = []
    with path.open("rb") as file:
        is_component = file.read(8) == _COMPONENT_HEADER
        while is_component and (section := file.read(1)) and (size := _leb128(file)):
            if section == _EXPORT_SECTION:
                found += re.findall(rb"murmur:hook/lifecycle@[0-9.]+", file.read(size))
            else:
                file.seek(size, os.SEEK_CUR)
    served = EXPORTS["hook"][0]
    if found and served.encode() not in found:
        what = f"{path} exports {found[0].decode()}, and only {served} is served"
        raise MurError("E-RUN-001", what, f"rebuild it for {served}")
