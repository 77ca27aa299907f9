"""`mcp_servers`: the servers whose tools an agent gets, in the shape that editors use."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mur_mcp.config.models import http_url
from mur_mcp.config.units import Duration
from mur_mcp.config.yaml_file import Section
from mur_mcp.errors import quoted

_WHOLE_REFERENCE = re.compile(r"((?:Bearer|Basic|Token) )?((?:env|file|cmd|keychain|text):.+)", re.DOTALL)
_VARIABLE = re.compile(r"\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile(r"(^|[-_])((api)?key|token|secret|password|authorization|cookie)$", re.IGNORECASE)
_WRITTEN_SECRET = re.compile(r"((?:Bearer|Basic|Token) )?([ -~]{8,})")
# No secrets: to mask or withhold these would break the job's commands.
_ORDINARY = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TZ", "TERM")
# Editors' own variables. A server starts in the job's work folder.
_EDITORS = {"workspaceFolder": ".", "userHome": "${HOME}"}


def _text(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a NUL character")
    if asked := re.search(r"\$\{input:[^}]*\}", str(value)):
        raise ValueError(f"only VS Code can ask for {asked[0]}; use a variable, such as ${{TOKEN}}")
    return str(value).lower() if isinstance(value, bool) else value


Text = Annotated[str, BeforeValidator(_text)]


class McpServer(Section):
    """A program that is started in the job's sandbox, or a URL."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: Text | None = None
    args: tuple[Text, ...] = ()
    env: dict[str, Text] = Field(default_factory=dict, repr=False)
    url: Text | None = None
    headers: dict[str, Text] = Field(default_factory=dict, repr=False)
    # For its start, and for each call.
    timeout_secs: Duration = 120
    disabled: bool = False

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set either command or url")
        if (self.url and (self.args or self.env)) or (self.command and self.headers):
            raise ValueError("args and env go with command, and headers with url")
        if self.url and "${" not in self.url:
            http_url(self.url)
        for name in (*self.env, *self.headers):
            if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
                raise ValueError(f"{quoted(name)} is not the name of a variable or a header")
        if not all(value.isascii() and value.isprintable() for value in self.headers.values()):
            raise ValueError("a header must be one line of ASCII")
        return self

    def parts(self, key: str, value: str) -> list[str]:
        """Splits one of its values: plain text at even places, references to secrets at odd ones."""
        is_setting = key in self.env or key in self.headers
        if is_setting and (whole := _WHOLE_REFERENCE.fullmatch(value)):
            if whole[2].removeprefix("env:") not in _ORDINARY:
                return [whole[1] or "", whole[2], ""]
            value = f"${{{whole[2]}}}"
        written = is_setting and "${" not in value and _WRITTEN_SECRET.fullmatch(value)
        if written and _SECRET_NAME.search(key):
            return [written[1] or "", f"text:{written[2]}", ""]
        text, *rest = _VARIABLE.split(value)
        parts = [text]
        for name, default, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            found = os.environ.get(name, "")
            if own := _EDITORS.get(name) or (not is_setting and self.env.get(name)):
                first, *others = self.parts(name, own)
            elif name in _ORDINARY or (found.startswith("/") and os.path.isdir(found)):
                first, others = found or default or "", []
            else:
                first, others = ("", [f"env:{name}", ""]) if found or default is None else (default, [])
            parts[-1] += first
            parts += others
            parts[-1] += after
        return parts

    @property
    def references(self) -> list[str]:
        words = [("args", word) for word in (self.url, self.command, *self.args) if word]
        values = (*self.env.items(), *self.headers.items(), *words)
        return [part for key, value in values for part in self.parts(key, value)[1::2]]


def _by_name(servers: Any) -> Any:
    """MUR's own profiles hold a list, in which each server has its `name`."""
    if isinstance(servers, list) and all(isinstance(each, dict) and "name" in each for each in servers):
        return {re.sub("[^A-Za-z0-9_-]", "_", str(each["name"])): each for each in servers}
    return servers


def _named_for_tools(servers: dict[str, McpServer]) -> dict[str, McpServer]:
    for name in servers:
        if not re.fullmatch("[A-Za-z0-9_-]{1,48}", name):
            raise ValueError(f"the name {quoted(name)} must be 1 to 48 letters, digits, '_' or '-'")
    return servers


McpServers = Annotated[dict[str, McpServer], BeforeValidator(_by_name), AfterValidator(_named_for_tools)]
