"""Keeping an MCP server's secrets out of the conversation and the job's records."""

import json
from pathlib import Path
from urllib.parse import quote

from mur_mcp.records.logs import OutputLog

_SHOWN_AS = "[secret]"
# Masking anything shorter would garble ordinary text.
_SHORTEST = 4


class Mask:
    """Replaces each secret that it has been told of, also where JSON or a URL escapes it."""

    def __init__(self) -> None:
        self.forms: list[str] = []

    def add(self, secret: str) -> None:
        if len(secret) >= _SHORTEST:
            forms = {*self.forms, secret, json.dumps(secret)[1:-1], quote(secret, safe="")}
            self.forms = sorted(forms, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for form in self.forms:
            text = text.replace(form, _SHOWN_AS)
        return text


class MaskedLog(OutputLog):
    """Holds back an end that may be the start of a secret, until the next write shows whether it is."""

    def __init__(self, path: Path, mask: Mask) -> None:
        super().__init__(path)
        self._mask, self._held = mask, ""

    def __exit__(self, *failure: object) -> None:
        try:
            self.flush()
        finally:
            super().__exit__(*failure)

    def write(self, data: bytes) -> None:
        if not self._mask.forms:
            super().write(data)
            return
        # Secrets are ASCII, and Latin-1 carries every other byte through unchanged.
        text = self._mask(self._held + data.decode("latin-1"))
        begun = (n for form in self._mask.forms for n in range(1, len(form)) if text.endswith(form[:n]))
        cut = len(text) - max(begun, default=0)
        self._held = text[cut:]
        super().write(text[:cut].encode("latin-1"))

    def flush(self) -> None:
        held, self._held = self._held, ""
        super().write(held.encode("latin-1"))
