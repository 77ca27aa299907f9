"""Telling work from going round in circles."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

_REMEMBERED_STEPS = 1024
# Names that we make up afresh for each call's log.
_FRESH_NAME = re.compile("(wrk_|tool-)[0-9a-f]{12}")

Calls = frozenset[str]


def signature(name: str, arguments: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()[:16]


class Repetition:
    """Remembers which calls have followed which, and with what results.

    Running the tests again after a new edit is no cycle, so a step counts with the one before it.
    """

    def __init__(self) -> None:
        self._last: Calls = frozenset()
        self._results: dict[tuple[Calls, Calls], int] = {}

    def may_repeat(self, calls: Calls) -> bool:
        return calls <= self._last or (self._last, calls) in self._results

    def repeats(self, calls: Calls, results: Iterable[str]) -> bool:
        """Whether these were the last calls again, or came round again with the same results."""
        step, outcome = (self._last, calls), hash(frozenset(_FRESH_NAME.sub("", text) for text in results))
        repeated = calls <= self._last or self._results.get(step) == outcome
        self._results.pop(step, None)
        self._results[step], self._last = outcome, calls
        if len(self._results) > _REMEMBERED_STEPS:
            del self._results[next(iter(self._results))]
        return repeated
