"""Whether a run's owner is still there."""

import time
from dataclasses import dataclass
from typing import Literal

from mur_mcp.host import process_identity

Liveness = Literal["alive", "stalled", "dead", "n/a"]


@dataclass(frozen=True)
class Owner:
    id: str
    pid: int
    identity: str
    bell: str
    beat_wall: float
    # Monotonic time is shared by the processes of one boot and skips a laptop's sleep, so waking is no stall.
    beat_monotonic: float
    stale_after: float

    def liveness(self) -> Liveness:
        if process_identity(self.pid) != self.identity:
            return "dead"
        return "stalled" if time.monotonic() - self.beat_monotonic > self.stale_after else "alive"

    @property
    def silent_for(self) -> float:
        return time.time() - self.beat_wall
