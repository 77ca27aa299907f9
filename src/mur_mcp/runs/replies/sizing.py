"""Keeping replies within what every client will show."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from mur_mcp.records.fence import one_line

REPLY_BYTES = 8000


def json_size(value: object) -> int:
    """As the most wasteful encoder would write it, with everything outside ASCII escaped."""
    return len(json.dumps(value))


def head_within(text: str, size: int) -> str:
    while json_size(text) > size:
        text = f"{text[: len(text) * 3 // 4 - 1]}…"
    return text


def tail_within(text: str, size: int) -> str:
    while json_size(text) > size:
        text = text[len(text) // 4 + 1 :]
    return text


def fitting_warnings(warnings: Sequence[str], size: int) -> list[str]:
    shown: list[str] = []
    # Those of the run itself say more than a file's unknown keys do.
    for text in sorted(
        warnings, key=lambda text: text.startswith(("warning[W-SEC-019]", "warning[W-MAN", "stale"))
    ):
        line = head_within(one_line(text, 700), size - 100)
        if json_size([*shown, line]) > size - 60:
            return [*shown, f"… and {len(warnings) - len(shown)} more warnings"]
        shown.append(line)
    return shown


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def short_line(text: str | None, chars: int, size: int | None = None) -> str | None:
    return text and head_within(one_line(text, chars), size or chars)


def fitting_items(items: Sequence[str], size: int) -> list[str]:
    shown: list[str] = []
    for item in items:
        line = short_line(item, 200) or ""
        if json_size([*shown, line]) > size:
            return [*shown, f"… and {len(items) - len(shown)} more"]
        shown.append(line)
    return shown


def without_blanks(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
