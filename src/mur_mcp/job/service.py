"""A command that others wait for: telling when it is ready, and what keeps it from being so."""

from collections.abc import Callable, Mapping, Sequence
from urllib.parse import urlsplit

import anyio

from mur_mcp.job.seam import Event, Noted, Readiness, Ready
from mur_mcp.process.inspection import listening_ports
from mur_mcp.process.process import Process
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import inert, one_line
from mur_mcp.sandbox.sandbox import Sandbox

_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS, _BETWEEN_CHECKS_SECS = 0.01, 0.1, 0.2
# A development server compiles on its first request.
_CHECK_SECS = 30
# Servers often open a debugger's port just before their own.
_OTHER_PORT_SECS = 0.5
# The awaited text may come in pieces, with colour codes between them.
_REMEMBERED_BYTES = 8192


class ServiceWatch:
    """Emits Ready once the job meets its Readiness, after its ports have been published."""

    def __init__(
        self,
        readiness: Readiness,
        check: Sequence[str],
        published: Mapping[int, int],
        sandbox: Sandbox,
        output: OutputLog,
        emit: Callable[[Event], None],
    ) -> None:
        """`check` is the readiness's command. `published` has the host's ports of the last attempt."""
        self._readiness, self._check, self._wanted = readiness, check, published
        self._sandbox, self._output, self._emit = sandbox, output, emit
        self._urls: dict[int, str | None] = {}
        self._recent, self._printed = b"", anyio.Event()
        self._ready = False
        if readiness.text:
            output.observer = self._look_for_text

    async def watch(self, process: Process) -> None:
        readiness, process.is_whole_job = self._readiness, True
        if readiness.port:
            await self._await_listener(process, readiness.port)
            await self._publish(readiness.port)
        if readiness.text:
            await self._printed.wait()
        if readiness.url or self._check:
            await self._await_check()
        for port in sorted(listening_ports(await process.members())):
            await self._publish(port)
        ports = tuple((port, urlsplit(url or "").port or port) for port, url in self._urls.items())
        self._emit(Noted(url=next(iter(self._urls.values()), None), ports=ports))
        self._ready = True
        self._emit(Ready())

    def card_for_exit(self, code: int) -> str:
        when = "while it was still needed" if self._ready else "before it was ready"
        remedy = "read its output" if code else "keep it in the foreground"
        return f"✗ failed: the service exited with code {code} {when} · {remedy}"

    async def _publish(self, port: int) -> None:
        if port not in self._urls:
            self._urls[port] = await self._sandbox.publish(port, self._wanted.get(port, 0))

    async def _await_listener(self, process: Process, port: int) -> None:
        # The kernel raises no event when a socket starts to listen.
        pause, others, since, said = _FIRST_PAUSE_SECS, set[int](), 0.0, ""
        while port not in (found := listening_ports(await process.members())):
            if found != others:
                others, since = found, anyio.current_time()
            elif anyio.current_time() - since > _OTHER_PORT_SECS:
                listed = ", ".join(map(str, sorted(others)))
                words = f"it listens on {listed}, not on {port}: correct `ready` or the command" * bool(
                    others
                )
                if words != said:
                    self._emit(Noted(wrong_port=(said := words)))
            await anyio.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE_SECS))
        if said:
            self._emit(Noted(wrong_port=""))

    async def _await_check(self) -> None:
        said = ""
        while True:
            problem = f"the check took more than {_CHECK_SECS}s"
            with anyio.move_on_after(_CHECK_SECS):
                problem = await (self._run_check() if self._check else self._request())
            if problem != said:
                self._emit(Noted(activity=(said := problem) and f"not ready: {problem}"))
            if not problem:
                return
            await anyio.sleep(_BETWEEN_CHECKS_SECS)

    async def _run_check(self) -> str:
        last = bytearray()

        def keep(data: bytes) -> None:
            last[:] = (last + data)[-200:]

        code = (await (await self._sandbox.spawn(self._check)).pump(keep)).code
        words = one_line(last.decode(errors="replace"), 200)
        return f"the check exits with {code}: {words}".removesuffix(": ") if code else ""

    async def _request(self) -> str:
        import httpx2

        url = httpx2.URL(self._readiness.url or "")
        headers = {"Host": url.netloc.decode(), "Accept": "text/html, */*"}
        if published := self._urls[self._readiness.port or 0]:
            url = url.copy_with(host="127.0.0.1", port=urlsplit(published).port)
        # It is the job's own server, so its certificate is of its own making.
        client = httpx2.AsyncClient(trust_env=False, verify=False, timeout=None)
        try:
            async with client, client.stream("GET", url, headers=headers) as reply:
                return "" if 200 <= reply.status_code < 400 else f"it answers {reply.status_code}"
        except httpx2.HTTPError:
            return "it listens, but does not answer"

    def _look_for_text(self, data: bytes) -> None:
        self._recent = self._recent[-_REMEMBERED_BYTES:] + data
        if (self._readiness.text or "") in inert(self._recent.decode(errors="replace")):
            self._output.observer = None
            self._printed.set()
