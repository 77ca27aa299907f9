"""Two small things that the driver and its jobs wait on."""

from contextlib import suppress

import anyio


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
