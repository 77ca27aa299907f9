"""What an agent CLI reports, in no CLI's format."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

from mur_mcp.models.prices import Usage

Json = dict[str, Any]
_Cut = Literal["interrupted", "max_tokens", "max_turns", "cost_usd", "refusal", "no_answer"]
Verdict = Literal["done", "failed", "no_login", "no_session"] | _Cut

_LONGEST_LINE = 64 << 20


class CliEnding(NamedTuple):
    """The CLI's own account of how it ended."""

    verdict: Verdict
    detail: str = ""


class Reporter(Protocol):
    """Takes what a CLI reports while it works."""

    def opened(self, session: str) -> None:
        """The CLI has named its session."""

    def stepped(self) -> None:
        """The model has begun another reply."""

    def said(self, text: str, *, fresh: bool = True) -> None:
        """Fresh text takes the place of the text on show; any other follows it."""

    def called(self, tool: str, arguments: Json) -> None: ...

    def refused(self, tool: str) -> None:
        """The CLI's own permission rules stopped a call."""

    def retrying(self, why: str) -> None: ...

    def used(self, model: str, usage: Usage, *, charged_later: bool = False, paid: bool = False) -> None:
        """`charged_later`: the CLI will say itself what this cost. `paid`: it has said so already."""

    def charged(self, usd: float) -> None:
        """The CLI's own figure for all that it has used since the last such figure."""


class Transcript(Protocol):
    """Reads the events of one run under `transport: process`."""

    def take(self, event: Json) -> None: ...

    def catch_up(self) -> None:
        """Reports what the CLI has recorded but not printed."""
        return

    def ending(self, stderr: str) -> CliEnding | None:
        """Only a result event says how it went: a rate-limited CLI can exit 0."""


class JsonLines:
    """Hands on each line of a stream that is a JSON object."""

    def __init__(self, take: Callable[[Json], object]) -> None:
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
