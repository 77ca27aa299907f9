"""Threads for guests. They are daemons, because one stuck in a system call can never be joined."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

# A guest may use 512 KiB of it, and macOS gives a thread no more than that by default.
_STACK_BYTES = 16 << 20
_IDLE_SECS = 60
_NICENESS = 10


class Outcome(NamedTuple):
    """What a function returned or raised."""

    value: object = None
    error: Exception | None = None


_Work = tuple[Callable[[], object], Callable[[Outcome], object]]


class Workers:
    """Runs each function at once, on an idle thread or a new one."""

    def __init__(self) -> None:
        threading.stack_size(_STACK_BYTES)
        self._idle: list[SimpleQueue[_Work]] = []

    def run(self, function: Callable[[], object], deliver: Callable[[Outcome], object]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            threading.Thread(
                target=self._serve, args=[inbox := SimpleQueue()], name="mur-wasm", daemon=True
            ).start()
        inbox.put((function, deliver))

    def _serve(self, inbox: SimpleQueue[_Work]) -> None:
        if sys.platform == "linux":
            # Here priority belongs to the thread, so spinning guests give way to the event loop.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        while True:
            try:
                function, deliver = inbox.get(timeout=_IDLE_SECS)
            except Empty:
                with suppress(ValueError):  # work is on its way
                    return self._idle.remove(inbox)
                continue
            try:
                outcome = Outcome(function())
            except Exception as error:
                outcome = Outcome(error=error)
            self._idle.append(inbox)
            deliver(outcome)
            del function, deliver, outcome
