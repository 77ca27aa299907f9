"""trace.jsonl: one line for each thing that a job did."""

import json
import os
import time
from pathlib import Path
from typing import Self

_ENCODER = json.JSONEncoder(default=str, check_circular=False)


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
        event = {
            "event_type": event_type,
            "session_id": self.session_id,
            "timestamp": time.time_ns() // 1_000_000,
        }
        event.update((key, value) for key, value in fields.items() if value is not None)
        self._file.write(_ENCODER.encode(event).encode() + b"\n")
