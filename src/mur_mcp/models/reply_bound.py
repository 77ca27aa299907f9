"""The most tokens that a reply may have: how many, and under which of the field's three names."""

import re
from typing import Any

from mur_mcp.config.models import Model
from mur_mcp.models.providers import api_of, is_openai

FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# Messages insists on a bound, and thinking counts towards it.
_GENEROUS, _MODEST = 64_000, 8192
_NAMED_LIMIT = re.compile(r"max_tokens: \d+ (?:>|\\u003e) (\d+)")


def reply_bound(model: Model) -> Any:
    return model.max_tokens or next((model.params[name] for name in FIELDS if model.params.get(name)), None)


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
