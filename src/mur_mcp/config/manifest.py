"""murmur.yaml, of either generation: a capsule's, with its MCP servers, and an artifact's."""

import json
import os
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.limits import Limits
from mur_mcp.config.models import LOOPBACK_HOSTS, http_url
from mur_mcp.config.units import Count, Duration
from mur_mcp.config.yaml_file import WORD, Section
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


Policy = Literal["allow", "ask", "deny"]
SCOPED_NAME = re.compile(f"({WORD}/)?{WORD}")
_VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9.+_-]{0,63}")


def _private_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.hostname and (
        parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in LOOPBACK_HOSTS)
    ):
        return url
    raise ValueError("must be an https URL, or an http one on loopback")


Endpoint = Annotated[str, AfterValidator(_private_url)]


class Upstream(Section):
    """Where a driver's model is, in Murmur's newer format."""

    endpoint: Endpoint | None = None
    api_key: SecretStr | None = None
    keyless: bool = False


class ArtifactEntry(Section):
    """A tool, hook, skill or driver that a capsule lists."""

    unimplemented = frozenset({"on_overflow"})

    name: str
    version: str | None = None
    runtime: Literal["tool", "wasm", "native", "driver", "hook", "skill"] = "tool"
    source: str | None = None
    local_source: bool = False
    prompt_payload: bool = False
    capabilities: Capabilities | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    gateway: Upstream | None = None


class Driver(Section):
    """The component that speaks to the model, or Murmur's name for a wire format, and its settings."""

    artifact: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)


class Compaction(Section):
    """How full the context may get before the conversation is summarized."""

    unimplemented = frozenset({"model"})

    threshold: float = Field(default=0.98, gt=0, le=1)


class Inference(Section):
    """The block that makes a capsule an agent."""

    transport: Literal["http", "process", "acp"] = "http"
    model_ref: str | None = None
    fallback_chain: tuple[str, ...] = ()
    provider: str | None = None
    model: str | None = None
    driver: Driver = Field(default_factory=Driver)
    endpoint: Endpoint | None = None
    api_key: SecretStr | None = None
    command: str | None = None
    args: tuple[str, ...] = ()
    max_turns: Count | None = None
    max_tokens: Count | None = None
    system_prompt: str | None = None
    system_prompt_file: str | None = None
    system_prompt_artifact: str | None = None
    compaction: Compaction = Field(default_factory=Compaction)
    # Left raw: junk here warns and keeps the default, as it does in the environment.
    first_delta_timeout_secs: Any = None
    idle_timeout_secs: Any = None

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if sum(map(bool, (self.system_prompt, self.system_prompt_file, self.system_prompt_artifact))) > 1:
            raise ValueError("set only one of system_prompt, system_prompt_file and system_prompt_artifact")
        return self


class Lifecycle(Section):
    """How long a job waits for an answer or a command."""

    unimplemented = frozenset({"after_task", "queue_depth", "conversation"})

    task_acceptance: Literal["single", "none", "queue"] = "single"
    input_timeout_secs: Duration | None = None
    shell_grace_secs: float = Field(default=10, ge=0, allow_inf_nan=False)


class Context(Section):
    """The size of the model's context, where the capsule states it."""

    max_tokens: Count | None = None


class Tracing(Section):
    """How much of each tool call the trace keeps."""

    include_tool_output: bool = False
    capture: Literal["none", "meta", "content"] = "meta"


class ToolRule(Section):
    """The policy for one tool name or `prefix*`."""

    pattern: str
    policy: Policy
    risk: str | None = None


class ToolRules(Section):
    """A capsule's tool policy."""

    tools: tuple[ToolRule, ...] = ()


class Hitl(Section):
    """Loads so that its stale keys can be named."""

    unimplemented = frozenset({"mode", "auto_approve_tiers"})
    open_ended = True


class Manifest(Section):
    """A capsule's murmur.yaml. docs/reference.md explains each key."""

    unimplemented = frozenset({"network", "observability", "exports", "control", "deploy"})

    name: str
    version: str
    mur_version: str | None = None
    description: str = ""
    artifacts: tuple[ArtifactEntry, ...] = ()
    capabilities: Capabilities = Field(default_factory=Capabilities)
    inference: Inference | None = None
    mcp_servers: McpServers = Field(default_factory=dict)
    lifecycle: Lifecycle = Field(default_factory=Lifecycle)
    context: Context = Field(default_factory=Context)
    trace: Tracing = Field(default_factory=Tracing)
    limits: Limits = Field(default_factory=Limits)
    entitlements: ToolRules = Field(default_factory=ToolRules)
    hitl: Hitl | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_inference_is_an_agent(cls, data: Any) -> Any:
        return {**data, "inference": data["inference"] or {}} if "inference" in data else data


def _matching(pattern: re.Pattern[str]) -> AfterValidator:
    def check(text: str) -> str:
        if not pattern.fullmatch(text):
            raise ValueError(f"{quoted(text)} must be letters, digits, '.', '_' and '-'")
        return text

    return AfterValidator(check)


def _schema(value: Any) -> Any:
    """It goes into every list of tools, so it must be plain JSON."""
    schema = json.loads(value) if isinstance(value, str) else value
    json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
    return schema


class UpstreamAuth(Section):
    """The header in which a driver's provider takes its key."""

    header: str = Field(pattern="^[A-Za-z0-9-]+$")
    value: str = Field(pattern=r"^[ -~]*\{key\}[ -~]*$")


class ModelSizes(Section):
    """What a driver knows of one of its models."""

    open_ended = True

    max_output_tokens: Count | None = None
    context_window: Count | None = None


class ArtifactManifest(Section):
    """The murmur.yaml of a tool, hook, skill or driver."""

    open_ended = True

    name: Annotated[str, _matching(SCOPED_NAME)]
    version: Annotated[str, _matching(_VERSION)]
    runtime: Literal["tool", "wasm", "native", "driver", "hook", "skill"] | None = None
    implementation: Literal["wasm", "native"] = "wasm"
    description: str = ""
    input_schema: Annotated[dict[str, Any], BeforeValidator(_schema)] = Field(default_factory=dict)
    requires_files: tuple[str, ...] = ()
    binding: str | tuple[str, ...] | None = None
    execution_mode: Literal["blocking", "async"] = "blocking"
    commit_policy: str = "none"
    upstream_auth: UpstreamAuth | None = None
    models: dict[str, ModelSizes] = Field(default_factory=dict)
    # These two hold for the tool as a target by itself; inside a capsule, that capsule's apply.
    capabilities: Capabilities = Field(default_factory=Capabilities)
    limits: Limits = Field(default_factory=Limits)

    @property
    def native(self) -> bool:
        return "native" in (self.implementation, self.runtime)
