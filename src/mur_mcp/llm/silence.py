"""How long a stream may say nothing. There is no bound on how long it may go on."""

import asyncio
import os
from typing import Self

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
    """Raises TimeoutError out of its block. A chunk only notes the time, so it costs no timer."""

    def __init__(self, bounds: Silence) -> None:
        self._bounds, self._loop = bounds, asyncio.get_running_loop()
        self.shortest = min(bounds.values())
        self._current = FIRST_DELTA
        self._progress = self._heard = self._loop.time()
        self._timeout = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        # The variable of the bound that bit.
        self.bitten: str | None = None

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._check()
        return self

    async def __aexit__(self, *failure: object) -> None:
        assert self._timer
        self._timer.cancel()
        await self._timeout.__aexit__(*failure)  # type: ignore[arg-type]

    def heard(self) -> None:
        """Any bytes, a ping included."""
        self._heard = self._loop.time()

    def progressed(self) -> None:
        self._progress = self._heard
        if self._current != IDLE:
            self._current = IDLE
            self._check()

    def finish_within(self, seconds: float) -> None:
        self._timeout.reschedule(min(self._timeout.when() or float("inf"), self._loop.time() + seconds))

    def _check(self) -> None:
        if self._timer:
            self._timer.cancel()
        longer = max(self._bounds, key=self._bounds.__getitem__)
        # Pings show a live socket, not progress, so they stretch a wait only to the longer bound.
        quiet, stalled = self._heard + self._bounds[self._current], self._progress + self._bounds[longer]
        if min(quiet, stalled) > self._loop.time():
            self._timer = self._loop.call_at(min(quiet, stalled), self._check)
        else:
            same = self._bounds[longer] == self._bounds[self._current]
            self.bitten = self._current if quiet <= stalled or same else longer
            self._timer = self._loop.call_at(0, self._timeout.reschedule, 0)
