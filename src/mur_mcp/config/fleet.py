"""fleet.yaml: named agents, a goal and one budget."""

from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from mur_mcp.config.limits import Limits
from mur_mcp.config.manifest import Hitl
from mur_mcp.config.units import Duration, Price
from mur_mcp.config.yaml_file import Section
from mur_mcp.errors import quoted

# MUR's default router is its own concierge agent; without an agent of that name a fleet has no router.
DEFAULT_ROUTER = "mur"
_KINDS = {"command": "command", "cmd": "command", "marker": "marker"}


def _zero_is_unset(value: Any) -> Any:
    return None if str(value) in ("", "0") else value


def _condition(done_when: str) -> str:
    """`command:LINE`, `marker:TEXT` and `queue-empty` in one spelling. The rest is for the router."""
    word, colon, rest = (part.strip() for part in done_when.partition(":"))
    kind = _KINDS.get(word.lower())
    if colon and kind:
        if not rest:
            raise ValueError("needs text after the colon")
        return f"{kind}:{rest}"
    if colon and (close := get_close_matches(word.lower(), _KINDS, 1, 0.8)):
        raise ValueError(f"{quoted(word)} is no kind of condition; did you mean '{_KINDS[close[0]]}:'?")
    return (
        "queue-empty" if done_when.strip().lower().replace("_", "-") == "queue-empty" else done_when.strip()
    )


class Loop(Section):
    """`loop`: when a fleet is done."""

    trigger: str = "manual"
    done_when: Annotated[str, AfterValidator(_condition)] = ""
    deadline: Annotated[Duration | None, BeforeValidator(_zero_is_unset)] = None
    budget_usd: Price | None = None
    max_iterations: Any = None

    @property
    def needs_router(self) -> bool:
        return self.done_when not in ("", "queue-empty") and not self.done_when.startswith(
            ("command:", "marker:")
        )


class FleetFile(Section):
    """All of fleet.yaml."""

    unimplemented = frozenset({"procedure", "parallel", "skills"})

    name: str
    channel_id: str | None = None
    display_name: str = ""
    description: str = ""
    goal: str = ""
    router: str | None = None
    members: tuple[str, ...] = Field(min_length=1, max_length=64)
    # The member whose last step is the fleet's result.
    result_from: str | None = None
    rules: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    limits: Limits = Field(default_factory=Limits)
    loop: Loop = Field(default_factory=Loop)
    hitl: Hitl | None = None

    @property
    def own_limits(self) -> Limits:
        """`limits`, with MUR's older loop keys standing in where it is silent."""
        return Limits(
            deadline=self.limits.deadline or self.loop.deadline,
            stuck=self.limits.stuck,
            cost_usd=self.limits.cost_usd or self.loop.budget_usd or None,
        )


@dataclass(frozen=True)
class Fleet:
    """A fleet of the catalog, with its router settled."""

    name: str
    file: Path
    bundled: bool
    spec: FleetFile
    warnings: tuple[str, ...]
    stale: tuple[str, ...]
