"""What is known about each provider."""

from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from mur_mcp.config.models import Model
from mur_mcp.errors import MurError, quoted

Api = Literal["chat", "responses", "messages"]


class _Provider(NamedTuple):
    url: str
    key_variable: str | None = None


_PROVIDERS = {
    "anthropic": _Provider("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "openai": _Provider("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "gemini": _Provider("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "openrouter": _Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "deepseek": _Provider("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "mistral": _Provider("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "ollama": _Provider("http://127.0.0.1:11434/v1"),
    "lmstudio": _Provider("http://127.0.0.1:1234/v1"),
    "vllm": _Provider("http://127.0.0.1:8000/v1"),
    **dict.fromkeys(("llamacpp", "llama_cpp", "localai", "mlx"), _Provider("http://127.0.0.1:8080/v1")),
}
_PATHS: dict[Api, str] = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}


def at_providers_host(model: Model) -> bool:
    known = _PROVIDERS.get(model.provider)
    return bool(known and urlsplit(model.base_url or known.url)[:2] == urlsplit(known.url)[:2])


def usual_key_variable(model: Model) -> str | None:
    """A provider's key goes only to that provider, unless `secret` says otherwise."""
    return _PROVIDERS[model.provider].key_variable if at_providers_host(model) else None


def api_of(model: Model) -> Api:
    named = next((api for api, path in _PATHS.items() if (model.base_url or "").endswith(path)), None)
    if chosen := model.api or named:
        return chosen
    if model.provider in ("anthropic", "claude"):
        return "messages"
    # OpenAI's reasoning models take tools only on Responses; its imitators mostly have only chat.
    return (
        "responses"
        if model.provider == "codex" or (model.provider == "openai" and at_providers_host(model))
        else "chat"
    )


def endpoint(model: Model) -> str:
    if not model.base_url and model.provider not in _PROVIDERS:
        remedy = f"set its base_url in models.yaml, or use one of: {', '.join(_PROVIDERS)}"
        raise MurError("E-RUN-005", f"provider {quoted(model.provider)} has no known address", remedy)
    url, api = urlsplit(model.base_url or _PROVIDERS[model.provider].url), api_of(model)
    path = url.path.rstrip("/").removesuffix(_PATHS[api])
    if not path or (api == "messages" and not path.endswith("/v1")):
        path += "/v1"
    return url._replace(path=path + _PATHS[api]).geturl()
