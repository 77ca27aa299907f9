"""Driving `claude` and `codex exec`: how each is started, and reading its events."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mur_mcp.llm.draft import MOST_CHARS, Json
from mur_mcp.llm.messages import Listener

Verdict = Literal["done", "failed", "interrupted", "max_turns", "cost_usd"]

_CLAUDE_STOPS: dict[str, Verdict] = {"error_max_turns": "max_turns", "error_max_budget_usd": "cost_usd"}


@dataclass(frozen=True)
class Login:
    """What a CLI needs of the user's own: it keeps its login and its sessions there."""

    read: tuple[Path, ...]
    write: tuple[Path, ...]
    env: dict[str, str]


def _is_codex(command: str) -> bool:
    return "codex" in Path(command).name


def login(command: str) -> Login:
    variable, folder = ("CODEX_HOME", ".codex") if _is_codex(command) else ("CLAUDE_CONFIG_DIR", ".claude")
    state = Path(os.environ.get(variable) or Path.home() / folder).resolve()
    program = Path(shutil.which(command) or command).resolve()
    # An npm package's program needs the files beside it; any other is granted alone.
    package = next((parent for parent in program.parents if parent.name == "node_modules"), program)
    return (
        Login((package,), (state,), {variable: str(state)}) if state.is_dir() else Login((package,), (), {})
    )


def launch(
    command: str,
    *,
    task: str,
    system: str,
    model: str,
    resume: str | None,
    max_turns: int | None,
    budget_usd: float | None,
    confined: bool,
    may_use_shell: bool,
) -> tuple[list[str], bytes]:
    """Its arguments and its stdin. The task goes by stdin, where it cannot read as an option."""
    if _is_codex(command):
        # Its own sandbox cannot start inside Landlock, so it is on only where ours is not.
        sandbox = "danger-full-access" if confined else "workspace-write"
        argv = [command, "exec", "--json", "--skip-git-repo-check", "-s", sandbox]
        argv += [*(["-m", model] if model else []), *(["resume", resume] if resume else []), "-"]
        return argv, "\n\n".join(filter(None, (None if resume else system, task))).encode()
    argv = [command, "-p", "--output-format", "stream-json", "--verbose", "--strict-mcp-config"]
    argv += [
        "--permission-mode",
        "acceptEdits",
        "--allowedTools" if may_use_shell else "--disallowedTools",
        "Bash",
    ]
    options = {
        "model": model,
        "append-system-prompt": system,
        "resume": resume,
        "max-turns": max_turns,
        "max-budget-usd": budget_usd,
    }
    return argv + [
        word for name, value in options.items() if value for word in (f"--{name}", str(value))
    ], task.encode()


class Transcript:
    """Only a result event says how it went: a rate-limited CLI can exit 0."""

    def __init__(
        self, command: str, listener: Listener, on_tool_call: Callable[[str, dict[str, Any]], None]
    ) -> None:
        self._take = self._from_codex if _is_codex(command) else self._from_claude
        self._listener, self._on_tool_call = listener, on_tool_call
        self._unread = bytearray()
        self._result: tuple[Verdict, str] | None = None
        self._last_error = ""
        self.session: str | None = None
        self.turns = 0
        self.text = ""

    def feed(self, data: bytes) -> None:
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                # Banners and events of other shapes are not ours to judge.
                with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
                    self._take(json.loads(line))
        del self._unread[MOST_CHARS:]

    def verdict(self, exit_code: int) -> tuple[Verdict, str]:
        if self._result:
            return self._result
        if self.text and not self._last_error:
            return "interrupted", ""
        return "failed", self._last_error or f"it exited with code {exit_code} and no result event"

    def _said(self, text: str) -> None:
        self.text = text
        self._listener.text(f"{text}\n")

    def _from_claude(self, event: Json) -> None:
        self.session = event.get("session_id") or self.session
        if event["type"] == "assistant":
            self.turns += 1
            for block in event["message"]["content"]:
                if block["type"] == "text":
                    self._said(block["text"])
                elif block["type"] == "tool_use":
                    self._on_tool_call(block["name"], block["input"])
        elif event["type"] == "result":
            subtype, text = event.get("subtype", "success"), event.get("result") or ""
            if subtype == "success" and not event.get("is_error"):
                self._result, self.text = ("done", ""), text or self.text
            else:
                self._result = (
                    _CLAUDE_STOPS.get(subtype, "failed"),
                    text or str(event.get("errors") or subtype),
                )

    def _from_codex(self, event: Json) -> None:
        match event["type"]:
            case "thread.started":
                self.session = event["thread_id"]
            case "item.completed" if event["item"]["type"] == "agent_message":
                self.turns += 1
                self._said(event["item"]["text"])
            case "item.completed" if event["item"]["type"] not in ("reasoning", "error"):
                item = event["item"]
                self._on_tool_call(
                    item["type"], {key: item[key] for key in ("command", "changes", "tool") if key in item}
                )
            case "turn.completed":
                self._result = "done", ""
            case "turn.failed":
                self._result = "failed", event["error"]["message"]
            case "error":
                self._last_error = event["message"]
