"""How long a stream may say nothing. There is no bound on how long it may go on."""

import math
import os

import anyio

from mur_mcp.config.models import Model
from mur_mcp.config.units import parse_duration
from mur_mcp.errors import quoted

FIRST_DELTA, IDLE = "MUR_LLM_FIRST_DELTA_TIMEOUT_SECS", "MUR_LLM_IDLE_TIMEOUT_SECS"
_FIRST_DELTA_SECS, _IDLE_SECS = 300, 120
# Ollama says nothing for minutes while it builds a tool call.
_LOCAL_IDLE_SECS = 300

Silence = dict[str, float]


def silence_bounds(model: Model, first_delta: object, idle: object) -> tuple[Silence, list[str]]:
    """The capsule's values beat the environment's. Returns warnings for those that were refused."""
    bounds: Silence = {
        FIRST_DELTA: _FIRST_DELTA_SECS,
        IDLE: _LOCAL_IDLE_SECS if model.billed_as == "local" else _IDLE_SECS,
    }
    warnings = []
    for variable, declared in ((FIRST_DELTA, first_delta), (IDLE, idle)):
        key = f"inference.{variable.removeprefix('MUR_LLM_').lower()}"
        for name, value in ((variable, os.environ.get(variable)), (key, declared)):
            try:
                bounds[variable] = bounds[variable] if value is None else parse_duration(value)
            except ValueError:
                kept = f"keeping {bounds[variable]:g}s"
                warnings.append(
                    f"warning: {name}={quoted(value)} is not a number of seconds above zero — {kept}"
                )
    return bounds, warnings


class SilenceWatch:
    """Keeps the deadline of `scope` at the moment when a stream will have been quiet for too long."""

    def __init__(self, bounds: Silence) -> None:
        self._bounds, self._longer = bounds, max(bounds, key=bounds.__getitem__)
        self.shortest = min(bounds.values())
        self._current = FIRST_DELTA
        self._progress = self._heard = anyio.current_time()
        self._finish_by = math.inf
        self.scope = anyio.CancelScope(deadline=self._heard + bounds[FIRST_DELTA])

    def heard(self, *, progressed: bool) -> None:
        """Takes note of any bytes, a ping included."""
        self._heard = anyio.current_time()
        if progressed:
            self._progress, self._current, self._finish_by = self._heard, IDLE, math.inf
        self._set_deadline()

    def finish_within(self, seconds: float) -> None:
        self._finish_by = min(self._finish_by, self._heard + seconds)
        self._set_deadline()

    @property
    def bitten(self) -> str:
        """The variable of the bound that runs out first."""
        same = self._bounds[self._longer] == self._bounds[self._current]
        return self._current if self._quiet_at <= self._stalled_at or same else self._longer

    @property
    def _quiet_at(self) -> float:
        return self._heard + self._bounds[self._current]

    @property
    def _stalled_at(self) -> float:
        """Pings show a live socket, not progress, so they stretch a wait only to the longer bound."""
        return self._progress + self._bounds[self._longer]

    def _set_deadline(self) -> None:
        # Each move costs a timer, so the deadline may be up to 2% late.
        due, slack = min(self._quiet_at, self._stalled_at, self._finish_by), self.shortest / 50
        if due == self._finish_by:
            self.scope.deadline = due
        elif not due <= self.scope.deadline <= due + slack:
            self.scope.deadline = due + slack
