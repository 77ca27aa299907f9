"""models.yaml: where each model is, how to sign in, and what it costs."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from mur_mcp.config.units import Count, Duration, Price
from mur_mcp.config.yaml_file import Section

Billing = Literal["local", "subscription", "usage_billed"]

_LOCAL_PROVIDERS = {"ollama", "mlx", "llamacpp", "llama_cpp", "localai", "lmstudio", "local"}
AGENT_CLIS = ("claude", "codex")
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
        raise ValueError("must be an http or https URL, without a login in it")
    return url


HttpUrl = Annotated[str, AfterValidator(http_url)]


class Model(Section):
    """One entry of models.yaml."""

    provider: Annotated[str, AfterValidator(str.lower)]
    model: str
    base_url: HttpUrl | None = None
    # `env:NAME`, `file:PATH`, `cmd:COMMAND` or `keychain:SERVICE[/ACCOUNT]`. A manifest's literal key is
    # `text:KEY`.
    secret: SecretStr | None = None
    # The wire format; by default the provider's usual one.
    api: Literal["chat", "responses", "messages"] | None = None
    stream: bool = True
    params: dict[str, Any] = Field(default_factory=dict)
    max_tokens: Count | None = None
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    context_window: Count | None = None
    input_cost_per_1k: Price | None = None
    output_cost_per_1k: Price | None = None
    cost_per_1k_tokens: Price | None = None
    cache_read_cost_per_1k: Price | None = None
    cache_write_cost_per_1k: Price | None = None
    billing: Billing | None = None
    # How long to keep trying while the provider is overloaded.
    retry_for: Duration = 600

    @property
    def billed_as(self) -> Billing:
        if self.billing:
            return self.billing
        # vLLM is also rented out, and an entry with a price is one of those.
        priced = self.cost_per_1k_tokens or self.input_cost_per_1k or self.output_cost_per_1k
        if self.provider in _LOCAL_PROVIDERS or (self.provider == "vllm" and not priced):
            return "local"
        return "subscription" if self.provider in AGENT_CLIS else "usage_billed"

    @property
    def on_loopback(self) -> bool:
        return urlsplit(self.base_url or "").hostname in LOOPBACK_HOSTS


class ModelsFile(Section):
    """The whole file."""

    schema_version: Count = Field(default=1, le=1)
    models: dict[str, Model] = Field(default_factory=dict)
