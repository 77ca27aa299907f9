"""The standing server's bearer token. It lies in $MUR_HOME, which no job can read."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError

_SHORTEST = 16


def token_file(home: Home) -> Path:
    return home.private / "http-token"


def ensure_token(home: Home) -> str:
    file = token_file(home)
    home.create_private()
    if not file.exists():
        # Linked into place, so that two first starts agree and nobody reads half of it.
        with tempfile.NamedTemporaryFile("w", dir=home.private) as draft, suppress(FileExistsError):
            draft.write(secrets.token_urlsafe(32) + "\n")
            draft.flush()
            os.link(draft.name, file)
    file.chmod(0o600)
    token = file.read_text("ascii", "replace").strip()
    if len(token) < _SHORTEST or not token.isascii():
        raise MurError(
            "E-NET-001", f"the token in {file} is too short or not ASCII", "delete the file for a new one"
        )
    return token
