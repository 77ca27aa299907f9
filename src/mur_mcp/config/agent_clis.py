"""Agent CLIs as models: which are known, which are installed, and whether one spends money."""

import json
import os
import re
import shutil
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from io import StringIO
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
class UserFolder:
    """A folder of the user's, which a variable may move."""

    variable: str
    # Beneath the home folder, when the variable is not set.
    default: str
    inside: str = ""

    def path(self) -> Path:
        return Path(os.environ.get(self.variable) or Path.home() / self.default, self.inside)


CLAUDE = UserFolder("CLAUDE_CONFIG_DIR", ".claude")
CLAUDE_ACCOUNT = UserFolder("CLAUDE_CONFIG_DIR", "")
CODEX = UserFolder("CODEX_HOME", ".codex")
GEMINI = UserFolder("GEMINI_CLI_HOME", "", ".gemini")
OPENCODE_CONFIG = UserFolder("XDG_CONFIG_HOME", ".config", "opencode")
OPENCODE_CACHE = UserFolder("XDG_CACHE_HOME", ".cache", "opencode")
OPENCODE_DATA = UserFolder("XDG_DATA_HOME", ".local/share", "opencode")

NAMES = ("claude", "codex", "gemini", "opencode")
_NATIVE = ("codex", "claude")

# The files that say how each CLI signs in, and the words in them that show a subscription or a meter.
_SIGN_IN_FILES = {
    "claude": {CLAUDE: "settings.json .credentials.json", CLAUDE_ACCOUNT: ".claude.json"},
    "codex": {CODEX: "auth.json .env config.toml"},
    "gemini": {GEMINI: "settings.json"},
    "opencode": {OPENCODE_DATA: "auth.json", OPENCODE_CONFIG: "opencode.json* config.json"},
}
_SUBSCRIBED = {"claudeAiOauth", "CLAUDE_CODE_OAUTH_TOKEN", "refresh_token", "oauth-personal", "oauth"}
_METERED = re.compile(
    r"\w+_API_KEY|ANTHROPIC_AUTH_TOKEN|CLAUDE_CODE_USE_(BEDROCK|FOUNDRY|VERTEX|MANTLE)|apiKeyHelper|primaryApiKey"
    r"|env_key|experimental_bearer_token|api|apiKey"
)
_NOT_ITS_OWN = {"projects", "mcp", "mcpServers", "mcp_servers", "mcpOAuth"}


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
        billing="subscription" if _has_subscription(login, variables) else "usage_billed",
        transport="acp" if over_acp else "process",
        command=os.path.expanduser(command),
        args=inference.args,
        variables=variables,
        assumed=not (provider or over_acp),
    )


def _has_subscription(name: str, variables: tuple[str, ...]) -> bool:
    """Whether the CLI is known to run on one. Any other set-up may be metered, so `cost_usd` binds it."""
    given = {variable: os.environ.get(variable) for variable in variables}
    words = _words_in(given)
    for folder, patterns in _SIGN_IN_FILES.get(name, {}).items():
        for file in (file for pattern in patterns.split() for file in folder.path().glob(pattern)):
            words |= _words_in(read_settings(file))
    return bool(words & _SUBSCRIBED) and not any(map(_METERED.fullmatch, words))


def _words_in(value: object) -> set[str]:
    """The names that have a value anywhere in some settings, and the values that are text."""
    if not isinstance(value, dict):
        return {value} if isinstance(value, str) else set()
    inner = {name: each for name, each in value.items() if each and name not in _NOT_ITS_OWN}
    return {word for name, each in inner.items() for word in (name, *_words_in(each))}


def read_settings(file: Path) -> dict[str, Any] | None:
    """A CLI's .env, TOML or JSON file; JSON may have comments and trailing commas. None if unreadable."""
    with suppress(OSError, ValueError, TypeError):
        text = file.read_text("utf-8-sig")
        if file.name == ".env":
            from dotenv import dotenv_values

            return dotenv_values(stream=StringIO(text), interpolate=False)
        if file.suffix == ".toml":
            return tomllib.loads(text)
        for extra in (r"//[^\n]*|/\*.*?\*/", r",(?=\s*[]}])"):
            text = re.sub(rf'("(?:\\.|[^"\\])*")|{extra}', r"\1", text, flags=re.DOTALL)
        return {**json.loads(text)}
    return None
