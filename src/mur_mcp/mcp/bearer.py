"""What a bridge and a standing server share: the bearer token, and the header that names a bridge."""

import secrets
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.files import locked, write_whole

CONNECTION_HEADER = "Mur-Connection"
_SHORTEST = 16


def token_file(home: Home) -> Path:
    """It lies in $MUR_HOME, which no job can read."""
    return home.private / "http-token"


def ensure_token(home: Home) -> str:
    file = token_file(home)
    home.create_private()
    with locked(file.with_suffix(".lock")):  # so that two first starts agree
        if not file.exists():
            write_whole(file, f"{secrets.token_urlsafe(32)}\n".encode())
    file.chmod(0o600)
    token = file.read_text("ascii", "replace").strip()
    if len(token) < _SHORTEST or not token.isascii():
        what = f"the token in {file} is too short or not ASCII"
        raise MurError("E-NET-001", what, "delete the file for a new one")
    return token
