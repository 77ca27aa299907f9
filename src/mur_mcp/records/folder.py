"""A job's folder, and the trace in it. The job may write `work`, `home` and `tmp`; the rest is ours."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from mur_mcp.records.logs import CAP_BYTES
from mur_mcp.records.text import without_blanks


class JobFolder:
    """The paths in one job's folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.work, self.home, self.tmp, self.logs = root / "work", root / "home", root / "tmp", root / "logs"
        # Takes its writes to /tmp, unless it shares its run's.
        self.tmp_layer = root / "tmp-layer"
        self.trace = root / "trace.jsonl"
        self.result, self.diff = root / "out/result.txt", root / "out/changes.diff"

    def create(self) -> None:
        for folder in (self.work, self.home, self.tmp, self.logs, self.result.parent):
            folder.mkdir(parents=True, exist_ok=True)

    def log(self, *lines: str) -> None:
        self.append_log("bootstrap", "".join(f"{line}\n" for line in lines).encode(errors="replace"))

    def append_log(self, name: str, data: bytes) -> None:
        if data:
            with open(f"{self.root}/logs/{name}.log", "ab", buffering=0) as file:
                if file.tell() < CAP_BYTES:
                    file.write(data)


def remove_tree(root: Path) -> None:
    """Removes what a job left, however deep it goes and whatever it made read-only."""
    with suppress(RecursionError):
        shutil.rmtree(root, ignore_errors=True)
    if root.exists() and not root.is_symlink():
        for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run(
                [*command, root], stdin=subprocess.DEVNULL, capture_output=True, env={"PATH": os.defpath}
            )


def uuid7_hex() -> str:
    """Sorts by time. (The standard library has this only from Python 3.14.)"""
    noise = os.urandom(10).hex()
    return f"{time.time_ns() // 1_000_000:012x}7{noise[:3]}{8 + int(noise[3], 16) % 4:x}{noise[4:19]}"


def elapsed_ms(since: float) -> int:
    return round((time.monotonic() - since) * 1000)


class Trace:
    """Appends one session's events to a job's trace."""

    def __init__(self, path: Path) -> None:
        self.session_id = f"ses_{uuid7_hex()}"
        self._file = path.open("ab", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, event_type: str, **fields: object) -> None:
        now = time.time_ns() // 1_000_000
        event = {"event_type": event_type, "session_id": self.session_id, "timestamp": now}
        self._file.write(json.dumps(event | without_blanks(fields), default=str).encode() + b"\n")
