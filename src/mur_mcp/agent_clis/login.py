"""A job's copy of the user's login. A refresh token works once, so new tokens must reach both sides."""

import json
import os
import re
import tempfile
import time
from base64 import urlsafe_b64decode
from contextlib import suppress
from pathlib import Path
from typing import Any

from mur_mcp.agent_clis.state_folder import StateFolder

# Only these come back from a job. A login file can also name a program or a URL to load settings from.
_TOKEN_FIELDS = frozenset(
    {"accessToken", "refreshToken", "expiresAt", "refreshTokenExpiresAt"}
    | {"access_token", "refresh_token", "id_token", "last_refresh", "expiry_date"}
    | {"access", "refresh", "expires"}
)
# In milliseconds since 1970. Codex has none, but its access token is a JWT.
_EXPIRY = re.compile(rb'"(?:expiresAt|expiry_date|expires)":\s*(\d{1,18})')
_JWT_CLAIMS = re.compile(rb'"access_token":\s*"[\w-]+\.([\w-]+)\.')
# The CLIs refresh a token about this long before it expires.
_EARLY_SECS = 300


def needs_refresh(login: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = login.read_bytes()
        times = [int(milliseconds) / 1000 for milliseconds in _EXPIRY.findall(content)]
        times += [json.loads(urlsafe_b64decode(part + b"=="))["exp"] for part in _JWT_CLAIMS.findall(content)]
        return any(expiry < time.time() + _EARLY_SECS for expiry in times)
    return False


class LoginCopy:
    """One login file, kept in step between the user's folder and a job's."""

    def __init__(self, original: Path, state: StateFolder, name: str) -> None:
        self._original, self._state, self._name = original.resolve(), state, name
        self._given = self._original.read_bytes()
        state.write(name, self._given)

    def exchange(self) -> None:
        # Either side may be half written just now; the next exchange sees it whole.
        with suppress(FileNotFoundError, ValueError, RecursionError):
            users, jobs = self._original.read_bytes(), self._state.read(self._name)
            login = json.loads(users)
            if jobs and jobs != self._given:
                merged = _refreshed(login, json.loads(self._given), json.loads(jobs))
                if merged != login:
                    self._save(users := json.dumps(merged, indent=2).encode())
            if users != self._given:
                self._given = users
                self._state.write(self._name, users)

    def _save(self, content: bytes) -> None:
        with tempfile.NamedTemporaryFile(dir=self._original.parent, delete=False) as draft:
            draft.write(content)
        os.replace(draft.name, self._original)


def _refreshed(users: Any, given: Any, jobs: Any, field: str = "") -> Any:
    """The user's login, with the tokens that the job has renewed and the user has not."""
    if all(isinstance(each, dict) for each in (users, given, jobs)):
        return {
            name: _refreshed(value, given.get(name), jobs.get(name), name) for name, value in users.items()
        }
    is_token = field in _TOKEN_FIELDS and all(isinstance(each, str | int | float) for each in (users, jobs))
    return jobs if is_token and jobs and users == given else users
