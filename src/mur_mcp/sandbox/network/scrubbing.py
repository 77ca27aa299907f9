"""Putting secrets into a request's headers, and taking them out of whatever comes back."""

import json
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote, quote_plus

from mur_mcp.sandbox.network.streams import CHUNK_BYTES

STAND_IN = "mur-stand-in-"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def stand_in() -> str:
    """What a job holds in place of a secret."""
    return f"{STAND_IN}{os.urandom(16).hex()}"


class Swap:
    """The secrets of one request and its reply, by their stand-ins."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._real = {given.encode(): real.encode() for given, real in secrets.items()}
        # Each spelling of a secret that a reply may hold, and what the job gets in its place.
        self._given = {
            form.encode(): given.encode() for given, real in secrets.items() for form in _forms(real)
        }
        self._held = b""

    def revealed(self, value: bytes) -> bytes:
        """A header's value with the real secrets in it, also inside a Basic login."""
        scheme, _, login = value.partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                if (real := self.revealed(plain := b64decode(login))) != plain:
                    self._given[b64encode(real)] = login
                    return b"%s %s" % (scheme, b64encode(real))
        for given, real in self._real.items():
            value = value.replace(given, real)
        return value

    def scrubbed(self, data: bytes) -> bytes:
        for form in sorted(self._given, key=len, reverse=True):
            data = data.replace(form, self._given[form])
        return data

    def scrubbed_part(self, part: bytes, *, last: bool) -> bytes:
        """Holds back an end that may begin a secret, until the next part shows whether it does."""
        data = self.scrubbed(self._held + part)
        cut = len(data) if last else min((_begun_at(data, form) for form in self._given), default=len(data))
        self._held = data[cut:]
        return data[:cut]


def _forms(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    escaped = {
        in_json,
        in_json.replace("/", "\\/"),
        quote(secret),
        quote(secret, safe=""),
        quote_plus(secret),
    }
    return {secret, *escaped, b64encode(secret.encode()).decode()}


def _begun_at(data: bytes, form: bytes) -> int:
    at = data.find(form[:1], max(0, len(data) - len(form)))
    while at >= 0 and not form.startswith(data[at:]):
        at = data.find(form[:1], at + 1)
    return len(data) if at < 0 else at


class Inflater:
    """Opens a reply that came compressed though we asked for none, so that it can be scrubbed."""

    ENCODINGS = (b"gzip", b"x-gzip", b"deflate")

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self.whole = True

    def parts(self, data: bytes) -> Iterator[bytes]:
        """Raises zlib.error."""
        part = b""
        while data or (len(part) == CHUNK_BYTES and not self.whole):
            if self.whole:
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            yield (part := self._member.decompress(data, CHUNK_BYTES))
            self.whole = self._member.eof
            data = self._member.unused_data if self.whole else self._member.unconsumed_tail
