"""What tokens cost: by models.yaml, else by genai-prices, else at a stated rate."""

from dataclasses import astuple, dataclass, replace
from typing import Any

from mur_mcp.config.models import Model

FALLBACK_PER_1K = 0.05
_ANTHROPIC_CACHE_SHARES = (0.1, 1.25)
_PRICE_LIST_NAMES = {"gemini": "google", "claude": "anthropic", "codex": "openai"}


@dataclass
class Usage:
    """The tokens of one request and its reply."""

    # Includes the tokens read from and written to the cache.
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    # What the provider says that it charged.
    usd: float | None = None

    def __add__(self, other: "Usage") -> "Usage":
        counts = (mine + theirs for mine, theirs in zip(astuple(self)[:4], astuple(other)[:4], strict=True))
        return replace(Usage(*counts), usd=None if other.usd is None else (self.usd or 0) + other.usd)

    @classmethod
    def from_openai(cls, usage: dict[str, Any], read: str, written: str) -> "Usage":
        """`read` and `written` are the format's words for the two directions."""
        details = usage.get(f"{read}_tokens_details") or {}
        tokens_in = int(usage.get(f"{read}_tokens") or 0)
        # Gemini counts its thinking in the total alone.
        rest = int(usage.get("total_tokens") or 0) - tokens_in if tokens_in else 0
        return cls(
            tokens_in,
            max(int(usage.get(f"{written}_tokens") or 0), rest),
            int(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0),
            int(details.get("cache_write_tokens") or 0),
        )


def _listed(model: Model, usage: Usage, *, anywhere: bool = False) -> Any:
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=max(usage.input, usage.cache_read + usage.cache_write),
        output_tokens=usage.output,
        cache_read_tokens=usage.cache_read or None,
        cache_write_tokens=usage.cache_write or None,
    )
    try:
        provider = None if anywhere else _PRICE_LIST_NAMES.get(model.provider, model.provider)
        return genai_prices.calc_price(tokens, model.model, provider_id=provider)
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


def _cache_shares(model: Model) -> tuple[float, float]:
    """What reading and writing the cache cost, as shares of plain input. Unknown, there is no discount."""
    kinds = (Usage(1000), Usage(1000, cache_read=1000), Usage(1000, cache_write=1000))
    for anywhere in (False, True):
        plain, read, write = (_listed(model, usage, anywhere=anywhere) for usage in kinds)
        if plain and plain.total_price:
            return float(read.total_price / plain.total_price), float(write.total_price / plain.total_price)
    return _ANTHROPIC_CACHE_SHARES if model.provider == "anthropic" else (1, 1)


def cost(model: Model, usage: Usage) -> float:
    if model.billed_as != "usage_billed":
        return 0
    declared = _declared(model)
    if not declared and usage.usd is not None:
        return usage.usd
    if not declared and (listed := _listed(model, usage)):
        return float(listed.total_price)
    rate_in, rate_out = declared or (FALLBACK_PER_1K, FALLBACK_PER_1K)
    total = max(0, usage.input - usage.cache_read - usage.cache_write) * rate_in + usage.output * rate_out
    if usage.cache_read or usage.cache_write:
        read_share, write_share = _cache_shares(model)
        read, write = model.cache_read_cost_per_1k, model.cache_write_cost_per_1k
        total += usage.cache_read * (rate_in * read_share if read is None else read)
        total += usage.cache_write * (rate_in * write_share if write is None else write)
    return total / 1000


def is_priced(model: Model) -> bool:
    """False where its cost is only assumed."""
    return bool(_declared(model) or _listed(model, Usage()))


def describe_rate(model: Model) -> str:
    if not is_priced(model):
        return f"an assumed ${FALLBACK_PER_1K}/1k tokens (its price is unknown)"
    return f"${cost(model, Usage(input=1000)):g}/1k tokens in, ${cost(model, Usage(output=1000)):g}/1k out"


def context_window(model: Model) -> int | None:
    if model.context_window or model.billed_as != "usage_billed" or _declared(model):
        return model.context_window
    listed = _listed(model, Usage())
    return listed.model.context_window if listed else None
