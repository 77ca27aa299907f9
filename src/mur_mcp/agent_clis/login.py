"""Lends a job the user's settings and login. A refresh token works once, so new tokens reach both sides."""

import json
import re
import time
from base64 import urlsafe_b64decode
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from mur_mcp.agent_clis.base import AgentCli, StateFolder
from mur_mcp.config.agent_clis import read_settings
from mur_mcp.errors import MurError
from mur_mcp.files import try_lock, write_whole

# Only these come back from a job. A login file can also name a program or a URL to load settings from.
_TOKEN_FIELDS = frozenset(
    {"accessToken", "refreshToken", "expiresAt", "refreshTokenExpiresAt"}
    | {"access_token", "refresh_token", "id_token", "last_refresh", "expiry_date"}
    | {"access", "refresh", "expires"}
)
# In milliseconds since 1970. Codex has none, but its access token is a JWT.
_EXPIRY = re.compile(r'"(?:expiresAt|expiry_date|expires)": (\d{1,18})')
_JWT_CLAIMS = re.compile(r'"access_token": "[\w-]+\.([\w-]+)\.')
# The CLIs refresh a token about this long before it expires.
_EARLY_SECS = 300
_EXCHANGE_SECS = 0.25
_LONGEST_TURN_SECS = 60


@asynccontextmanager
async def furnished(
    state: StateFolder,
    cli: AgentCli,
    files: Mapping[str, Path | bytes],
    refresh_lock: Path,
    has_answered: Callable[[], bool],
) -> AsyncIterator[None]:
    """Settings and logins hold keys, so they lie in the job's folder only while its CLI runs."""
    originals = cli.logins()

    async def keep_in_step() -> None:
        turn_ends = anyio.current_time() + _LONGEST_TURN_SECS
        while logins:
            await anyio.sleep(_EXCHANGE_SECS)
            for login in logins:
                login.exchange()
            if has_answered() or anyio.current_time() > turn_ends:
                turn.close()

    with refresh_lock.open("a") as turn, ExitStack() as afterwards:
        # Jobs that find the login expired start one at a time.
        while any(map(_needs_refresh, originals.values())) and not try_lock(turn.fileno()):
            await anyio.sleep(_EXCHANGE_SECS)
        for name in (*files, *originals):
            afterwards.callback(state.remove, name)
        try:
            state.create()
            for name, path in cli.shared().items():
                state.link(name, path.resolve())
            for name, source in files.items():
                state.write(name, source if isinstance(source, bytes) else source.read_bytes())
            logins = [LoginCopy(path, state, name) for name, path in originals.items()]
        except (NotADirectoryError, IsADirectoryError, PermissionError) as error:
            what = f"{state.path} cannot be furnished: {error.strerror}: {error.filename}"
            raise MurError("E-RUN-007", what, "correct that file, or start a new job") from None
        for login in logins:
            afterwards.callback(login.exchange)
        async with anyio.create_task_group() as background:
            background.start_soon(keep_in_step)
            yield
            background.cancel_scope.cancel()


def _needs_refresh(login: Path) -> bool:
    # Claude keeps the logins of the user's MCP servers in the same file, and no job refreshes those.
    content = json.dumps((read_settings(login) or {}) | {"mcpOAuth": None})
    times = [int(milliseconds) / 1000 for milliseconds in _EXPIRY.findall(content)]
    with suppress(ValueError, KeyError, TypeError):
        times += [
            float(json.loads(urlsafe_b64decode(f"{part}=="))["exp"]) for part in _JWT_CLAIMS.findall(content)
        ]
    return any(expiry < time.time() + _EARLY_SECS for expiry in times)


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
                    write_whole(self._original, users := json.dumps(merged, indent=2).encode())
            if users != self._given:
                self._given = users
                self._state.write(self._name, users)


def _refreshed(users: Any, given: Any, jobs: Any, field: str = "") -> Any:
    """The user's login, with the tokens that the job has renewed and the user has not."""
    if all(isinstance(each, dict) for each in (users, given, jobs)):
        return {
            name: _refreshed(value, given.get(name), jobs.get(name), name) for name, value in users.items()
        }
    is_token = field in _TOKEN_FIELDS and all(isinstance(each, str | int | float) for each in (users, jobs))
    return jobs if is_token and jobs and users == given else users
