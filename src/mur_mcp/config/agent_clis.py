"""Agent CLIs as models: which are known, which are installed, and whether one spends money."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mur_mcp.config.home import Home
from mur_mcp.config.manifest import Inference
from mur_mcp.config.models import Model
from mur_mcp.errors import MurError, quoted


class CliModel(Model):
    """A program that runs its own loop. `provider` says whose login it uses: a known CLI's name, or `acp`."""

    transport: Literal["process", "acp"]
    command: str
    args: tuple[str, ...] = ()
    # The server's variables that it is given, keys among them.
    variables: tuple[str, ...] = ()
    # Nothing said which CLI `command` is, so it is driven as claude.
    assumed: bool = False


@dataclass(frozen=True)
class Place:
    """A folder of the user's, which a variable may move."""

    variable: str
    # Beneath the home folder, when the variable is not set.
    default: str
    inside: str = ""

    def path(self) -> Path:
        return Path(os.environ.get(self.variable) or Path.home() / self.default, self.inside)


CLAUDE = Place("CLAUDE_CONFIG_DIR", ".claude")
CLAUDE_ACCOUNT = Place("CLAUDE_CONFIG_DIR", "")
CODEX = Place("CODEX_HOME", ".codex")
GEMINI = Place("GEMINI_CLI_HOME", "", ".gemini")
OPENCODE_CONFIG = Place("XDG_CONFIG_HOME", ".config", "opencode")
OPENCODE_DATA = Place("XDG_DATA_HOME", ".local/share", "opencode")

# For each bundled CLI capsule, the JSON files that may show an API key, and the words that do.
_KEY_SIGNS = {
    "claude": {
        (CLAUDE, "settings.json"): {"ANTHROPIC_API_KEY", "apiKeyHelper"},
        (CLAUDE_ACCOUNT, ".claude.json"): {"primaryApiKey"},
    },
    "codex": {(CODEX, "auth.json"): {"OPENAI_API_KEY"}},
    "gemini": {(GEMINI, "settings.json"): {"gemini-api-key", "vertex-ai"}},
    "opencode": {
        (OPENCODE_DATA, "auth.json"): {"api"},
        (OPENCODE_CONFIG, "opencode.json"): {"apiKey"},
        (OPENCODE_CONFIG, "opencode.jsonc"): {"apiKey"},
    },
}
NAMES = tuple(_KEY_SIGNS)
_NATIVE = ("codex", "claude")


def offered(name: str, overrides: Mapping[str, Mapping[str, Any] | None]) -> bool:
    """Whether to list the bundled capsule of that name: a CLI's only if it is installed, or set up."""
    return name not in NAMES or name in overrides or bool(shutil.which(name))


def selecting_lines(home: Home) -> list[str]:
    """For each installed CLI, how to run the agents on it."""
    return [
        f"to run agents on your {name}, put `default_model: {name}` in {home.config}"
        for name in NAMES
        if shutil.which(name)
    ]


def cli_model(inference: Inference, variables: tuple[str, ...]) -> CliModel:
    """The program that a `transport: process` or `transport: acp` block names."""
    over_acp = inference.transport == "acp"
    command = inference.command or inference.driver.artifact or (None if over_acp else "claude")
    if command is None:
        raise MurError("E-MAN-001", "transport: acp needs inference.command", "name the agent's program")
    known = next((name for name in (*_NATIVE, *NAMES) if name in Path(command).name), None)
    provider = inference.provider if inference.provider in NAMES else known
    if provider and provider not in _NATIVE and not over_acp:
        what = f"transport: process drives claude and codex, not {quoted(command)}"
        raise MurError("E-MAN-003", what, f"use transport: acp, as the bundled capsule {provider} does")
    login = provider or ("acp" if over_acp else "claude")
    return CliModel(
        provider=login,
        model=inference.model or "",
        billing="usage_billed" if _has_key(login, variables) else "subscription",
        transport="acp" if over_acp else "process",
        command=os.path.expanduser(command),
        args=inference.args,
        variables=variables,
        assumed=not (provider or over_acp),
    )


def _has_key(name: str, variables: tuple[str, ...]) -> bool:
    if any(variable.endswith("_API_KEY") and os.environ.get(variable) for variable in variables):
        return True
    signs = _KEY_SIGNS.get(name, {})
    return any(
        words & _words_in(read_settings(place.path() / file)) for (place, file), words in signs.items()
    )


def _words_in(value: object) -> set[str]:
    """The names that have a value anywhere in some settings, and the values that are text."""
    if isinstance(value, dict):
        return {word for name, inner in value.items() if inner for word in (name, *_words_in(inner))}
    return {value} if isinstance(value, str) else set()


def read_settings(file: Path) -> dict[str, Any] | None:
    """A CLI's JSON file, which may have comments and trailing commas. None if it cannot be read."""
    with suppress(OSError, ValueError, TypeError):
        text = file.read_text("utf-8-sig")
        for extra in (r"//[^\n]*|/\*.*?\*/", r",(?=\s*[]}])"):
            text = re.sub(rf'("(?:\\.|[^"\\])*")|{extra}', r"\1", text, flags=re.DOTALL)
        return {**json.loads(text)}
    return None
