"""What an agent CLI reports, in no CLI's format."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from mur_mcp.models.prices import Usage

Verdict = Literal[
    "done",
    "failed",
    "interrupted",
    "max_tokens",
    "max_turns",
    "cost_usd",
    "refusal",
    "no_answer",
    "no_login",
    "no_session",
]

_LONGEST_LINE = 64 << 20


@dataclass(frozen=True)
class Opened:
    """The CLI has named its session."""

    session: str


@dataclass(frozen=True)
class Stepped:
    """The model has begun another reply."""


@dataclass(frozen=True)
class Said:
    """The agent has said something."""

    text: str
    # It takes the place of the text on show; else it follows it.
    fresh: bool = True


@dataclass(frozen=True)
class Called:
    """The agent has called one of its tools."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Refused:
    """The CLI's own permission rules stopped a call."""

    tool: str


@dataclass(frozen=True)
class Retrying:
    """The CLI is waiting to ask its model again."""

    why: str


@dataclass(frozen=True)
class Used:
    """What the CLI reports that it has used."""

    model: str
    usage: Usage
    # The CLI will say itself what this cost, so an unknown price is not assumed.
    charged_later: bool = False
    # It has said so already.
    paid: bool = False


@dataclass(frozen=True)
class Charged:
    """The CLI's own figure for all that it has used since the last such figure."""

    usd: float


@dataclass(frozen=True)
class Ended:
    """The CLI's own account of how it ended."""

    verdict: Verdict
    detail: str = ""


Event = Opened | Stepped | Said | Called | Refused | Retrying | Used | Charged
Emit = Callable[[Event], None]


class JsonLines:
    """Hands on each line of a stream that is a JSON object."""

    def __init__(self, take: Callable[[dict[str, Any]], object]) -> None:
        self._take, self._unread = take, bytearray()

    def feed(self, data: bytes) -> None:
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                # Banners and events of other shapes are not ours to judge.
                with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
                    self._take({**json.loads(line)})
        del self._unread[_LONGEST_LINE:]
