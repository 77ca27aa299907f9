"""What tokens cost: by models.yaml, else by genai-prices, else at a stated rate."""

from dataclasses import dataclass
from typing import Any

from mur_mcp.config.models import Model

FALLBACK_PER_1K = 0.05
_PRICE_LIST_NAMES = {"gemini": "google", "claude": "anthropic", "codex": "openai"}


@dataclass
class Usage:
    # Includes the tokens read from and written to the cache.
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


def _listed(model: Model, usage: Usage) -> Any:
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=max(usage.input, usage.cache_read + usage.cache_write),
        output_tokens=usage.output,
        cache_read_tokens=usage.cache_read or None,
        cache_write_tokens=usage.cache_write or None,
    )
    try:
        return genai_prices.calc_price(
            tokens, model.model, provider_id=_PRICE_LIST_NAMES.get(model.provider, model.provider)
        )
    except LookupError:
        return None


def _declared(model: Model) -> tuple[float, float] | None:
    """Where only one direction has a rate, the other is not taken to be free."""
    rates = (model.cost_per_1k_tokens, model.output_cost_per_1k, model.input_cost_per_1k)
    either = next((rate for rate in rates if rate is not None), None)
    if either is None:
        return None
    return (
        either if model.input_cost_per_1k is None else model.input_cost_per_1k,
        either if model.output_cost_per_1k is None else model.output_cost_per_1k,
    )


def cost(model: Model, usage: Usage) -> float:
    if model.billed_as != "usage_billed":
        return 0
    declared = _declared(model)
    if not declared and (listed := _listed(model, usage)):
        return float(listed.total_price)
    rate_in, rate_out = declared or (FALLBACK_PER_1K, FALLBACK_PER_1K)
    return (usage.input * rate_in + usage.output * rate_out) / 1000


def describe_rate(model: Model) -> str:
    if not _declared(model) and not _listed(model, Usage()):
        return f"an assumed ${FALLBACK_PER_1K}/1k tokens (its price is unknown)"
    return f"${cost(model, Usage(input=1000)):g}/1k tokens in, ${cost(model, Usage(output=1000)):g}/1k out"


def context_window(model: Model) -> int | None:
    if model.context_window or model.billed_as != "usage_billed" or _declared(model):
        return model.context_window
    listed = _listed(model, Usage())
    return listed.model.context_window if listed else None
