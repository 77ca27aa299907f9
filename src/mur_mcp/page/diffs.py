"""The files in a diff: where each one's patch lies, and what it adds and removes."""

import hashlib
import re
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from mur_mcp.page.logs import open_log, stamp_of
from mur_mcp.page.requests import Json
from mur_mcp.records.logs import blocks, lines_of
from mur_mcp.records.text import inert

_MOST_FILES = 500
_HEADER = re.compile(rb'diff --git (?:a/(.*) b/\1|.* "?b/(.*?)"?)\n')


@dataclass
class _Patch:
    path: str
    start: int
    end: int = 0
    added: int = 0
    removed: int = 0
    # Equal for two jobs that changed the file alike.
    digest: str = ""


def changed_files(diff: Path | None) -> Json:
    return _changed_files(diff, stamp_of(diff))


@lru_cache(maxsize=16)
def _changed_files(diff: Path | None, _stamp: str) -> Json:
    patches: list[_Patch] = []
    digest, in_hunks = hashlib.sha256(), False
    with open_log(diff) as file:
        for line in (line for _, data in blocks(file) for line in lines_of(data)):
            if header := _HEADER.fullmatch(line):
                if len(patches) == _MOST_FILES:
                    return {"files": [asdict(patch) for patch in patches], "more": True}
                start = patches[-1].end if patches else 0
                patches.append(_Patch(_path(header[1] or header[2]), start, start))
                digest, in_hunks = hashlib.sha256(), False
            if patches:
                patch, in_hunks = patches[-1], in_hunks or line.startswith(b"@@")
                digest.update(line)
                patch.end, patch.digest = patch.end + len(line), digest.hexdigest()[:16]
                patch.added += in_hunks and line.startswith(b"+")
                patch.removed += in_hunks and line.startswith(b"-")
    return {"files": [asdict(patch) for patch in patches], "more": False}


def _path(quoted: bytes) -> str:
    """Git writes unusual bytes as C does."""
    plain = quoted.decode("unicode_escape", "replace").encode("latin-1", "replace")
    return inert(plain.decode(errors="replace"))
