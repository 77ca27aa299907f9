"""A callback for as long as a descriptor is ready: the one use of asyncio beneath anyio in this package.

anyio offers only a task that waits again for each message. That was measured at three times the CPU, and a
short job has a stream and three messages.
"""

import asyncio
from collections.abc import Callable


class Readiness:
    """Watches one descriptor on the running loop."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._loop = descriptor, asyncio.get_running_loop()

    def while_readable(self, callback: Callable[[], object]) -> None:
        self._loop.add_reader(self._descriptor, callback)

    def while_writable(self, callback: Callable[[], object]) -> None:
        self._loop.add_writer(self._descriptor, callback)

    def stop_reading(self) -> None:
        self._loop.remove_reader(self._descriptor)

    def stop_writing(self) -> None:
        self._loop.remove_writer(self._descriptor)
