"""The bounds that several jobs can share: money, and time without progress."""

from collections.abc import Callable, Iterator

from mur_mcp.config.limits import Bound
from mur_mcp.job.machine import Clock
from mur_mcp.job.seam import Acted, Stop, Stopped


class Budget:
    """What a job or a run has spent. It also draws on its launcher's budget, so no cap is ever fresh."""

    def __init__(self, bound: Bound | None, spent: float, launcher: "Budget | None") -> None:
        self.bound, self.spent, self._launcher = bound, spent, launcher

    def _caps(self) -> Iterator[tuple[float, Bound]]:
        if self.bound and self.bound.value is not None:
            yield self.bound.value - self.spent, self.bound
        if self._launcher:
            yield from self._launcher._caps()

    def require_funds(self) -> float | None:
        """The dollars left under the tightest cap, if there is one."""
        left, bound = min(self._caps(), key=lambda cap: cap[0], default=(None, None))
        if bound and left is not None and left <= 1e-12:
            raise Stopped(Stop.at(bound))
        return left


class ProgressWatch:
    """Stops an agent, or a fleet, that has made no progress for its `stuck` bound."""

    def __init__(self, bound: Bound, clock: Clock, warn: Callable[[str], None]) -> None:
        self._bound, self._clock, self._warn = bound, clock, warn
        # Starts with the first look, so that setting a job up is not held against it.
        self.last_progress: float | None = None
        self._last_calls: dict[str, frozenset[str]] = {}

    def progress(self) -> None:
        self.last_progress = self._clock.now()

    def saw(self, agent: str, acted: Acted) -> None:
        if acted.advanced or not acted.calls <= self._last_calls.get(agent, frozenset()):
            self.progress()
        if acted.calls:
            self._last_calls[agent] = acted.calls

    def require_progress(self) -> None:
        bound = self._bound
        self.last_progress = self.last_progress or self._clock.now()
        if bound.value is None or self._clock.now() - self.last_progress < bound.value:
            return
        if not bound.warns_only:
            raise Stopped(Stop.at(bound))
        self._warn(f"⚠ no progress for {bound.show()} — it may be stuck; Ctrl-C cancels it")
