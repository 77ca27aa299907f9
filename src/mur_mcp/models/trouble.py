"""Why a request brought no reply, and whether asking again can help."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import httpx2

_OVERFLOW = re.compile(
    r"prompt is too long|context.(length|window|size|limit)|too many (input )?tokens|input is too long|"
    r"exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_OVERLOAD = re.compile(r'overloaded|rate.limit|at capacity|"code": "?(429|50[23]|529)\b', re.IGNORECASE)
_OUT_OF_CREDIT = re.compile("insufficient_quota|credit balance", re.IGNORECASE)
_STALE_REASONING = re.compile(r"signature. in .thinking|invalid_encrypted_content", re.IGNORECASE)


@dataclass(frozen=True)
class Trouble:
    """What went wrong with one request."""

    why: str
    retry: bool = True
    retry_after: float | None = None
    # The provider is there but has no room, which minutes of waiting may cure.
    overloaded: bool = False
    overflow: bool = False
    # It was the request itself that the provider refused.
    rejected: bool = False
    # The provider broke off its own stream with an error.
    reported: bool = False
    # The variable of the silence bound that bit.
    bound: str | None = None

    @property
    def stale_reasoning(self) -> bool:
        return self.rejected and bool(_STALE_REASONING.search(self.why))

    @classmethod
    def in_stream(cls, error: str) -> "Trouble":
        overloaded = bool(_OVERLOAD.search(error))
        overflow = not overloaded and bool(_OVERFLOW.search(error))
        return cls(f"it reported {error}", overloaded=overloaded, overflow=overflow, reported=True)

    @classmethod
    def of_status(cls, response: httpx2.Response, body: str, *, hosted: bool) -> "Trouble":
        status, told = response.status_code, response.headers.get("x-should-retry")
        retry = told == "true" if told else status in (408, 409, 429) or status >= 500
        # A local server's 500 is about the request, and would come again.
        busy = status in (429, 502, 503, 504, 529) or (status >= 500 and hosted)
        return cls(
            f"HTTP {status}: {body}",
            retry,
            _retry_after(response.headers),
            overloaded=retry and busy and not _OUT_OF_CREDIT.search(body),
            overflow=status != 429 and bool(_OVERFLOW.search(body)),
            rejected=status in (400, 422),
        )


def _retry_after(headers: httpx2.Headers) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
