"""A command on a terminal: typing the caller's lines, and saying what it showed in answer."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from mur_mcp.job.seam import Event, Noted
from mur_mcp.process import inspection
from mur_mcp.process.process import Exit, Process
from mur_mcp.process.screen import Screen
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import inert

_TICK_SECS = 0.05
# How long a program that is not at work must be silent: at a prompt, and elsewhere.
_PROMPT_QUIET_SECS, _QUIET_SECS = 0.2, 1
_ANSWER_CHARS = 4096
# Hiding a shorter one would garble all the output.
_SHORTEST_PASSWORD = 4
_KEYS = re.compile(r"(?:[\x00-\x09\x0b-\x1a\x1c-\x1f\x7f]|\x1b(?:[\[O][0-9;]*[A-Z~])?)+")


class Terminal:
    """Keeps the job's log as its screen and scrollback read. What is typed goes to the process alone."""

    def __init__(self, typed_line: Callable[[], Awaitable[str]], emit: Callable[[Event], None]) -> None:
        self._typed_line, self._emit = typed_line, emit
        self._passwords: set[str] = set()
        self._typed = self._answered = 0
        # The screen when the first unanswered line was typed, and what has scrolled off it since.
        self._before = self._scrolled = ""
        self._active_at, self._changed = anyio.current_time(), anyio.Event()

    async def attend(self, process: Process, log: OutputLog) -> Exit:
        """Returns when the process has ended."""
        assert process.streams.input
        self._process, self._input, self._log = process, process.streams.input, log
        self._screen = Screen(self._keep, self._input.send_now)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._type)
                tasks.start_soon(self._watch)
                ended = await process.pump(self._take)
                tasks.cancel_scope.cancel()
        finally:
            self._screen.flush()
            self._emit(Noted(hung_up=True, answer=self._answer() if self._answered < self._typed else None))
            self._keep(self._screen.text())
            log.show(b"")
        return ended

    def _take(self, data: bytes) -> None:
        self._screen.feed(data)
        if self._log.observer:
            # Whoever learns that the awaited text has come must find it in the log.
            self._show()
            self._log.observer(data)
        self._stir()

    def _show(self) -> None:
        self._screen.flush()
        self._log.show(self._masked(self._screen.text()).encode())

    def _stir(self) -> None:
        self._active_at = anyio.current_time()
        self._changed.set()

    def _keep(self, text: str) -> None:
        self._scrolled = (self._scrolled + text)[-4 * _ANSWER_CHARS :]
        self._log.write_text(self._masked(text))

    def _masked(self, text: str) -> str:
        """A program may print the password that it was given."""
        for password in self._passwords:
            text = text.replace(password, "********")
        return text

    async def _type(self) -> None:
        # The process may end at any moment; its exit is then what counts.
        with suppress(OSError):
            while True:
                message = await self._typed_line()
                if self._answered == self._typed:
                    self._screen.flush()
                    self._before, self._scrolled = self._screen.text(), ""
                    self._emit(Noted(answer=""))
                for number, keys in enumerate(_keystrokes(message)):
                    # The next prompt may be for a password, and must first turn the echo off.
                    with anyio.move_on_after(_QUIET_SECS if number else 0):
                        while not await self._is_quiet():
                            await anyio.sleep(_TICK_SECS)
                    if self._input.hides_typing and len(keys.strip()) >= _SHORTEST_PASSWORD:
                        self._passwords.add(keys.strip())
                    await self._input.send(self._screen.keys(keys).encode(errors="replace"))
                    self._stir()
                self._typed += 1

    async def _watch(self) -> None:
        shown, told_at, hidden = "", 0.0, False
        while True:
            if self._answered == self._typed:
                with anyio.move_on_after(_QUIET_SECS):  # the echo can be turned off in silence
                    await self._changed.wait()
            await anyio.sleep(_TICK_SECS)
            if self._changed.is_set():
                self._changed = anyio.Event()
                self._show()
            if hidden != self._input.hides_typing:
                self._emit(Noted(secret_input=(hidden := not hidden)))
            if self._answered == (typed := self._typed):
                continue
            if await self._is_quiet():
                self._answered = typed
                self._emit(Noted(answers=typed, answer=self._answer()))
            elif anyio.current_time() > told_at + _QUIET_SECS and shown != (answer := self._answer()):
                shown, told_at = answer, anyio.current_time()
                self._emit(Noted(answer=answer))

    async def _is_quiet(self) -> bool:
        """Silence is not enough: it may be computing, or sleeping before it answers."""
        self._screen.flush()
        at_prompt = bool(self._screen.cursor.x) or self._screen.is_full_screen
        since = self._active_at
        if anyio.current_time() - since < (_PROMPT_QUIET_SECS if at_prompt else _QUIET_SECS):
            return False
        # One look can fall just as it wakes, or after it has printed and before that has been read.
        for _ in range(2):
            if inspection.at_work(await self._process.members(), sleeping_counts=not at_prompt):
                return False
            await anyio.sleep(_TICK_SECS / 2)
        return since == self._active_at

    def _answer(self) -> str:
        """From the first line that changed, or all of a program that fills the screen."""
        text = self._screen.text()
        if not self._screen.is_full_screen:
            text = self._scrolled + text
            for line in self._before.split("\n")[:-1]:
                if not text.startswith(f"{line}\n"):
                    break
                text = text[len(line) + 1 :]
        return self._masked(inert(text))[-_ANSWER_CHARS:]


def _keystrokes(message: str) -> list[str]:
    """Each line with its Enter, which is a carriage return. Control keys by themselves get none."""
    if re.fullmatch(r"\^[A-Z\[\\]", message):
        return [chr(ord(message[1]) - 64)]
    if _KEYS.fullmatch(message):
        return [message]
    return [f"{line}\r" for line in re.split(r"\r\n|\r|\n", message.removesuffix("\n").removesuffix("\r"))]
