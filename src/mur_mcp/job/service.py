"""A command that others wait for: telling when it is ready."""

from collections.abc import Awaitable, Callable

import anyio

from mur_mcp.job.seam import JobHost, Noted, Readiness, Ready
from mur_mcp.process.process import Exit
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import inert
from mur_mcp.sandbox.sandbox import Sandbox

_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 0.01, 0.1
# The awaited text may come in pieces, with colour codes between them.
_REMEMBERED_BYTES = 8192


class ServiceWatch:
    """Emits Ready once the job itself listens on its port, or has printed its text."""

    def __init__(self, readiness: Readiness, sandbox: Sandbox, output: OutputLog, host: JobHost) -> None:
        self._readiness, self._sandbox, self._output, self._host = readiness, sandbox, output, host
        self._recent = b""
        self._ready = False

    async def during(self, run: Callable[[], Awaitable[Exit]]) -> Exit:
        async with anyio.create_task_group() as watching:
            if self._readiness.port:
                watching.start_soon(self._await_listener, self._readiness.port)
            else:
                self._output.observer = self._look_for_text
            ended = await run()
            watching.cancel_scope.cancel()
        return ended

    def card_for_exit(self, code: int) -> str:
        when = "while it was still needed" if self._ready else "before it was ready"
        remedy = "read its output" if code else "keep it in the foreground"
        return f"✗ failed: the service exited with code {code} {when} · {remedy}"

    async def _await_listener(self, port: int) -> None:
        # The kernel raises no event when a socket starts to listen.
        pause = _FIRST_PAUSE_SECS
        while not self._sandbox.listens_on(port):
            await anyio.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE_SECS))
        if url := await self._sandbox.publish(port):
            self._host.emit(Noted(url=url))
        self._announce()

    def _look_for_text(self, data: bytes) -> None:
        self._recent = self._recent[-_REMEMBERED_BYTES:] + data
        if (self._readiness.text or "") in inert(self._recent.decode(errors="replace")):
            self._output.observer = None
            self._announce()

    def _announce(self) -> None:
        self._ready = True
        self._host.emit(Ready())
