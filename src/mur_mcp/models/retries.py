"""Which model of a chain to ask next, and when."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from mur_mcp.config.models import Model
from mur_mcp.models.trouble import Trouble

ATTEMPTS = 3
_FIRST_PAUSE_SECS, _LONGEST_BACKOFF_SECS = 0.5, 30
# Where a provider asks for a longer pause than this, the next model is asked meanwhile.
_LONGEST_PAUSE_SECS = 120


@dataclass
class Candidate:
    """A model of the chain, and how asking it has gone."""

    model: Model
    attempts: int = 0
    trouble: Trouble | None = None
    # The earliest time at which to ask it again; None once it is given up.
    due: float | None = 0
    overloaded_since: float | None = None
    # Failures other than overloads, of which it is allowed ATTEMPTS.
    faults: int = 0

    def failed(self, trouble: Trouble, now: float) -> None:
        self.attempts, self.trouble = self.attempts + 1, trouble
        backoff = min(_FIRST_PAUSE_SECS * 2 ** min(self.attempts - 1, 16), _LONGEST_BACKOFF_SECS)
        backoff *= random.uniform(1, 1.25)
        pause = backoff if trouble.retry_after is None else trouble.retry_after
        if trouble.overloaded:
            self.overloaded_since = self.overloaded_since or now
            pause = pause if self.attempts < ATTEMPTS else max(pause, backoff)
            again = now + pause <= self.overloaded_since + self.model.retry_for
        else:
            self.faults += 1
            again = trouble.retry and self.faults < ATTEMPTS and pause <= _LONGEST_PAUSE_SECS
        self.due = now + pause if again else None

    @property
    def failure(self) -> str:
        assert self.trouble
        tried = f"{self.attempts} attempt{'s' * (self.attempts > 1)}"
        kind = "timeout: " if self.trouble.bound else "overloaded: " if self.trouble.overloaded else ""
        return f"{self.model.model} gave no answer in {tried}: {kind}{self.trouble.why}"


def next_candidate(chain: Sequence[Candidate], now: float) -> Candidate | None:
    """Each has its first attempts in the chain's order. Then those that are overloaded take turns."""
    left = [each for each in chain if each.due is not None]
    fresh = (
        each for each in left if each.attempts < ATTEMPTS and (each.due or 0) - now <= _LONGEST_PAUSE_SECS
    )
    return next(fresh, None) or min(left, key=lambda each: each.due or 0, default=None)
