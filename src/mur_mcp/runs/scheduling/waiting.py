"""What the driver and its jobs wait on."""

from collections import deque
from contextlib import suppress

import anyio

from mur_mcp.job.seam import Steering, Stop


class Signal:
    """Wakes whoever is waiting at the moment."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def set(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


class Orders:
    """What a running job has been told, until its session asks. Of several stops, the first counts."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        self._steering: deque[Steering] = deque()
        self._changed = Signal()

    def tell(self, order: Stop | Steering) -> None:
        if isinstance(order, Stop):
            self.stop = self.stop or order
        else:
            self._steering.append(order)
        self._changed.set()

    async def stop_requested(self) -> Stop:
        while not self.stop:
            await self._changed.wait()
        return self.stop

    async def next_steering(self) -> Steering:
        while not self._steering:
            await self._changed.wait()
        return self._steering.popleft()


class Slot:
    """One job's place under the server's cap. Taking or releasing it twice does no harm."""

    def __init__(self, slots: anyio.CapacityLimiter) -> None:
        self._slots = slots
        self._held: object | None = None

    async def take(self) -> None:
        if self._held is None:
            await self._slots.acquire_on_behalf_of(token := object())
            self._keep(token)

    def take_if_free(self) -> None:
        with suppress(anyio.WouldBlock):
            self._slots.acquire_on_behalf_of_nowait(token := object())
            self._keep(token)

    def release(self) -> None:
        if self._held is not None:
            self._slots.release_on_behalf_of(self._held)
            self._held = None

    def _keep(self, token: object) -> None:
        self.release()
        self._held = token
