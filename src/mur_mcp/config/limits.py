"""Run limits: the one shape they have in every file, and which scope wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mur_mcp.config.units import Dollars, Duration, Stuck, format_duration
from mur_mcp.config.yaml_file import Bounds

Key = Literal["deadline", "stuck", "cost_usd"]
Source = Literal["call", "agent", "fleet", "global", "default"]
KEYS: tuple[Key, ...] = ("deadline", "stuck", "cost_usd")

ITERATION_CEILING = 10_000
JOB_DEADLINE, FLEET_DEADLINE, STUCK_AFTER = 30 * 60, 60 * 60, 10 * 60


class Limits(Bounds):
    """The `limits` block: time and money."""

    deadline: Duration | None = None
    stuck: Stuck | None = None
    cost_usd: Dollars | None = None


@dataclass(frozen=True)
class Scope:
    """The limits that one place sets."""

    source: Source
    limits: Limits
    # How to change a key here, with `{flag}`, `{key}` and `{value}` to fill in.
    change: str


@dataclass(frozen=True)
class Bound:
    """One limit in force, with where it was set and how to change it."""

    key: Key
    value: float | None
    source: Source
    change: str
    warns_only: bool = False

    def show(self, factor: float = 1) -> str:
        if self.value is None:
            return "off" if self.key == "stuck" else "none"
        value = self.value * factor
        return f"{value:.8f}".rstrip("0").rstrip(".") if self.key == "cost_usd" else format_duration(value)

    def command(self, value: str) -> str:
        return self.change.format(flag="--" + self.key.replace("_", "-"), key=self.key, value=value)

    @property
    def remedy(self) -> str:
        return f"raise it: {self.command(self.show(factor=2))}"


@dataclass(frozen=True)
class InForce:
    """The limits that hold for a job or a fleet."""

    deadline: Bound
    stuck: Bound
    cost_usd: Bound


def resolve(scopes: Sequence[Scope], *, default_deadline: float, attended: bool) -> InForce:
    """Per key, the first scope that sets it wins. A default is changed in the first scope that is a file."""
    change = next(scope.change for scope in scopes if scope.source != "call")
    bounds = {
        "deadline": Bound("deadline", None if attended else default_deadline, "default", change),
        "stuck": Bound("stuck", STUCK_AFTER, "default", change, warns_only=attended),
        "cost_usd": Bound("cost_usd", None, "default", change),
    }
    for scope in reversed(scopes):
        for key in KEYS:
            if (value := getattr(scope.limits, key)) is not None:
                bounds[key] = Bound(key, None if value == "off" else value, scope.source, scope.change)
    return InForce(**bounds)
