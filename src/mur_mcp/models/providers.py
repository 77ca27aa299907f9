"""What is known about each provider: its address, its key, its wire format, and how it bounds a reply."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from mur_mcp.config.home import Home
from mur_mcp.config.models import AGENT_CLIS, Model
from mur_mcp.config.secrets import read_secret
from mur_mcp.errors import MurError, quoted

Api = Literal["chat", "responses", "messages"]


# A hosted one's usual key is in NAME_API_KEY.
_PROVIDERS = {
    "anthropic": "https://api.anthropic.com/v1",
    "openai": "https://api.openai.com/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "openrouter": "https://openrouter.ai/api/v1",
    "deepseek": "https://api.deepseek.com/v1",
    "mistral": "https://api.mistral.ai/v1",
    "ollama": "http://127.0.0.1:11434/v1",
    "lmstudio": "http://127.0.0.1:1234/v1",
    "vllm": "http://127.0.0.1:8000/v1",
    **dict.fromkeys(("llamacpp", "llama_cpp", "localai", "mlx"), "http://127.0.0.1:8080/v1"),
}
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com")
API_PATHS: dict[Api, str] = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}


def at_providers_host(model: Model) -> bool:
    known = _PROVIDERS.get(model.provider)
    return bool(known and urlsplit(model.base_url or known)[:2] == urlsplit(known)[:2])


def api_of(model: Model) -> Api:
    named = next((api for api, path in API_PATHS.items() if (model.base_url or "").endswith(path)), None)
    if chosen := model.api or named:
        return chosen
    if model.provider in ("anthropic", "claude"):
        return "messages"
    # OpenAI's reasoning models take tools only on Responses; its imitators mostly have only chat.
    own = model.provider == "codex" or (model.provider == "openai" and at_providers_host(model))
    return "responses" if own else "chat"


def is_ollama(model: Model) -> bool:
    return model.provider == "ollama" or urlsplit(model.base_url or "").port == 11434


def is_openai(model: Model) -> bool:
    """OpenAI's own service, or Azure's copy of it."""
    host = urlsplit(model.base_url or "").hostname or ""
    azure = model.provider.startswith("azure") or host.endswith(_AZURE_HOSTS)
    return azure or (model.provider == "openai" and at_providers_host(model))


def is_family(model: Model, pattern: str) -> bool:
    """A family's rules are in its chat template, so they hold wherever it is served."""
    return bool(re.search(pattern, f"{model.provider}/{model.model}", re.IGNORECASE))


def _bundled_model_url() -> str:
    """MUR Hub serves its model on a new port each time, and writes down which."""
    file = Home.from_environment().root / "runtime/local_llm.url"
    url = os.environ.get("MUR_LOCAL_LLM_BASE_URL", "")
    with suppress(OSError, ValueError):
        return Model(provider="local", model="", base_url=(url or file.read_text()).strip()).base_url or ""
    remedy = (
        f"start MUR Hub, which writes its model's address to {file}, or set MUR_LOCAL_LLM_BASE_URL "
        "in the server's environment, or set model_ref to an entry of models.yaml that has a base_url"
    )
    raise MurError("E-RUN-005", "provider 'local' has no http address", remedy)


def _base_url(model: Model) -> str:
    if model.base_url:
        return model.base_url
    if model.provider == "local":
        return _bundled_model_url()
    if model.provider not in _PROVIDERS:
        remedy = f"set its base_url in models.yaml, or use one of: {', '.join(_PROVIDERS)}"
        raise MurError("E-RUN-005", f"provider {quoted(model.provider)} has no known address", remedy)
    return _PROVIDERS[model.provider]


def endpoint(model: Model) -> str:
    url, api = urlsplit(_base_url(model)), api_of(model)
    path = url.path.rstrip("/").removesuffix(API_PATHS[api])
    if not path or (api == "messages" and not path.endswith("/v1")):
        path += "/v1"
    return url._replace(path=path + API_PATHS[api]).geturl()


BOUND_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# Messages insists on a bound, and thinking counts towards it.
_GENEROUS, _MODEST = 64_000, 8192
_NAMED_LIMIT = re.compile(r"max_tokens: \d+ (?:>|\\u003e) (\d+)")


def reply_bound(model: Model) -> Any:
    return model.max_tokens or next(
        (model.params[name] for name in BOUND_FIELDS if model.params.get(name)), None
    )


def default_bound(model: Model) -> int:
    return max(1, min(_GENEROUS, model.context_window // 2)) if model.context_window else _GENEROUS


def chat_field(model: Model) -> str:
    """OpenAI's reasoning models refuse the old name, and Mistral the new one."""
    reasons = model.provider != "openrouter" and re.match(r"gpt-[5-9]|o[1-9]", model.model)
    new = is_openai(model) or reasons or "max_completion_tokens" in model.params
    return model.max_tokens_field or ("max_completion_tokens" if new else "max_tokens")


def corrected(model: Model, refusal: str) -> Model | None:
    """The model as a refusal shows it to be, where we had guessed its bound or the field's name."""
    api = api_of(model)
    if api == "messages" and not reply_bound(model) and "max_tokens" in refusal:
        named = _NAMED_LIMIT.search(refusal)
        return model.model_copy(update={"max_tokens": int(named[1]) if named else _MODEST})
    unknown = re.search("unsupported|unrecognized|unknown|not permitted", refusal, re.IGNORECASE)
    if api == "chat" and not model.max_tokens_field and unknown and chat_field(model) in refusal:
        other = "max_completion_tokens" if chat_field(model) == "max_tokens" else "max_tokens"
        return model.model_copy(update={"max_tokens_field": other})
    return None


def _reference(model: Model) -> tuple[str, str]:
    if model.secret:
        kind, _, where = model.secret.get_secret_value().partition(":")
        return kind, where
    # A provider's usual key goes only to that provider.
    hosted = at_providers_host(model) and _PROVIDERS[model.provider].startswith("https:")
    return ("env", f"{model.provider.upper()}_API_KEY") if hosted else ("none", "")


def key_variables(model: Model) -> set[str]:
    kind, where = _reference(model)
    return {where} if kind == "env" and model.provider not in AGENT_CLIS else set()


def key_files(model: Model) -> list[Path]:
    kind, where = _reference(model)
    return [Path(where).expanduser().absolute()] if kind == "file" else []


async def check_key(model: Model) -> str | None:
    """Returns the key, or None for a model that needs none."""
    kind, where = _reference(model)
    what = f"the key for {quoted(model.model)}"
    return None if kind == "none" else await read_secret(f"{kind}:{where}", what)
