"""How a job or a run ended."""

from dataclasses import dataclass
from typing import Literal

from mur_mcp.config.limits import Bound
from mur_mcp.errors import MurError

EndState = Literal["done", "failed", "stopped"]
StopReason = Literal[
    "deadline",
    "stuck",
    "cost_usd",
    "stream_interrupted",
    "max_tokens",
    "max_turns",
    "iteration_ceiling",
    "cancelled",
    "server_exit",
    "skipped",
    "fail_fast",
    "no_answer",
    "refusal",
]

TRUNCATION_MARK = "[output truncated: the model stopped sending]"
_CARD_CHARS = 300


@dataclass(frozen=True)
class Stop:
    """Why work was cut short, and how to go on."""

    reason: StopReason
    remedy: str

    @classmethod
    def at(cls, bound: Bound) -> "Stop":
        return cls(bound.key, bound.remedy)

    def card(self, iterations: int) -> str:
        if self.reason == "skipped":
            return f"⚠ skipped: it did not run · {self.remedy}"
        name = (
            self.reason
            if self.reason in ("cost_usd", "max_tokens", "max_turns")
            else self.reason.replace("_", " ")
        )
        return f"⚠ stopped at {name} ({iterations} iterations) — output may be incomplete · {self.remedy}"


class Stopped(Exception):
    """Raised where a bound bites; it becomes the job's settlement."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop)
        self.stop = stop


@dataclass(frozen=True)
class Settlement:
    """How a job or a run ended, with the card that says so."""

    state: EndState
    card: str
    stop: Stop | None = None
    exit_code: int | None = None
    resource_limit: str | None = None
    error: str | None = None
    # Our own lines for the model, shown after the job's output.
    advice: str | None = None
    iterations: int = 0
    output_bytes: int = 0

    @classmethod
    def done(cls) -> "Settlement":
        return cls("done", "✓ done")

    @classmethod
    def stopped(cls, stop: Stop, iterations: int = 0) -> "Settlement":
        return cls("stopped", stop.card(iterations), stop, iterations=iterations)

    @classmethod
    def failed(cls, error: MurError) -> "Settlement":
        what, remedy = (" ".join(part.split())[:_CARD_CHARS] for part in (error.what, error.remedy))
        return cls("failed", f"✗ failed: {what} · {remedy}", error=str(error))
