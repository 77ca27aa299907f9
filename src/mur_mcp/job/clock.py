"""The time that bounds are measured in."""

import math
import time

import anyio


class Clock:
    """Monotonic time, which on Linux and macOS stands still while the machine sleeps."""

    def now(self) -> float:
        return time.monotonic()

    def until(self, moment: float) -> anyio.CancelScope:
        """A scope that is cancelled at `moment`."""
        return anyio.move_on_after(None if moment == math.inf else moment - self.now())

    async def sleep(self, seconds: float) -> None:
        with self.until(self.now() + seconds):
            await anyio.sleep_forever()
