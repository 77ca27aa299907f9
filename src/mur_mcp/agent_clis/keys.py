"""Keeps a CLI's keys and logins outside its job, and makes the stand-ins that the job gets."""

import json
import os
import re
import shutil
import subprocess
import time
from base64 import urlsafe_b64decode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio

from mur_mcp.config.agent_clis import read_settings
from mur_mcp.errors import MurError
from mur_mcp.files import real, try_lock
from mur_mcp.sandbox.network.gateway import Gateway
from mur_mcp.sandbox.network.passage import Passage
from mur_mcp.sandbox.network.scrubbing import STAND_IN, stand_in
from mur_mcp.sandbox.secret_shapes import holds_secret

# Gives a secret's present value. It may change while a job runs.
Source = Callable[[], Awaitable[str]]

# The CLIs renew a token from five minutes before it expires, so they agree to by then.
_EARLY_SECS = 240
_RENEWAL_SECS = 60
LOOK_SECS = 30
_SECRET_NAME = re.compile(
    r"(?i)(?!env_key).*(key|token|secret|passw(or)?d|auth(orization)?|cookie|credentials?|_pat)"
)
_URL_WITH_LOGIN = re.compile(r"://[^/@\s]+@")
_MCP_SERVERS = ("mcp", "mcpServers", "mcp_servers", "mcpOAuth")
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")


@dataclass
class Login:
    """An OAuth login in a file of the user's, which other programs may renew at any time."""

    file: Path
    # Finds the access token in the file's content, and when it expires, in seconds since 1970.
    find: Callable[[dict[str, Any]], tuple[str, float]]
    # Has the file renewed. It blocks.
    renew: Callable[[], object]
    lock: Path
    _tried_at: float = 0

    def read(self) -> tuple[str, float] | None:
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            token, expiry = self.find(read_settings(self.file) or {})
            return (token.strip(), float(expiry)) if token else None
        return None

    async def token(self) -> str:
        """One that cannot be renewed is given as it is, so that the provider says what is wrong."""
        if self._is_due():
            # It goes on if the job is cancelled: stopped half way, it would lose the new refresh token.
            await anyio.to_thread.run_sync(self._renew_once, abandon_on_cancel=True)
        found = self.read()
        return found[0] if found else ""

    def _is_due(self) -> bool:
        found, now = self.read(), time.time()
        return bool(found and found[1] < now + _EARLY_SECS and now > self._tried_at + LOOK_SECS)

    def _renew_once(self) -> None:
        """A refresh token works once, so whoever comes second must find the work done."""
        with self.lock.open("a") as turn:
            while not try_lock(turn.fileno()):
                time.sleep(0.05)
            if self._is_due():
                try:
                    self.renew()
                finally:
                    self._tried_at = time.time()


def claims_of(token: str) -> dict[str, Any]:
    """Of a JWT. Raises ValueError or LookupError for any other token."""
    return {**json.loads(urlsafe_b64decode(token.split(".")[1] + "=="))}


@dataclass
class Service:
    """A model provider, as a job's CLI reaches it."""

    # Its name in the price list, if that is not the CLI's.
    provider: str = ""
    # The CLI's own prices, as fields of a models.yaml entry, by model.
    prices: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    # A login that can do more than ask the model is sent only to the paths that match.
    paths: re.Pattern[str] | None = None
    # The base URL for the job.
    url: str = ""
    sources: dict[str, Source] = field(default_factory=dict)
    # A provider may quote any other header back in a changed form, so keys go into these alone.
    headers: set[str] = field(default_factory=lambda: set(_KEY_HEADERS))


class Keys:
    """One start of a CLI: it opens a gateway for each service, and takes the secrets out of the settings.

    `variables` are those of the server's that the capsule lists. A CLI takes its own keys out of them, and
    the job gets the rest.
    """

    def __init__(
        self,
        variables: dict[str, str],
        open_gateway: Callable[[Gateway], Awaitable[str]],
        watch: Callable[[Service, Passage], Awaitable[None]],
        lock: Path,
        job_folder: Path,
    ) -> None:
        self.variables, self._listed = variables, frozenset(variables)
        self._open_gateway, self._watch, self._lock, self._job_folder = open_gateway, watch, lock, job_folder
        self._stand_ins: dict[str, str] = {}
        self._held: list[Callable[[], Awaitable[None]]] = []
        # The names of the settings that were left out, and that no stand-in replaces.
        self.withheld: list[str] = []
        self.watches = False

    async def open(self, url: str, service: Service, env: Mapping[str, str]) -> Service:
        """`env` is the CLI's environment with its real values, which may name a proxy or a certificate."""

        async def watch(passage: Passage) -> None:
            if service.paths and not service.paths.fullmatch(
                passage.path.partition("?")[0].removeprefix(base)
            ):
                passage.refusal = "this login is for the model's requests alone"
                return
            secrets = dict(gateway.secrets)
            for given, source in service.sources.items():
                # A file may be half written just now, and the value before it may still work.
                with suppress(MurError):
                    secrets |= {given: secret} if (secret := await source()) else {}
            gateway.secrets = secrets
            await self._watch(service, passage)

        try:
            gateway = Gateway(
                url, watch=watch, environment={**os.environ, **env}, key_headers=service.headers
            )
        except ValueError:
            what = "the base URL in the CLI's settings is not an http or https URL"
            raise MurError("E-RUN-007", what, "correct it there") from None
        base, query = urlsplit(url).path.rstrip("/"), urlsplit(url).query
        service.url = await self._open_gateway(gateway) + base + (f"?{query}" if query else "")
        self.watches = True
        return service

    def hide(self, service: Service, secret: str | Source) -> str:
        """Returns the stand-in. A key that serves two services has the same one for both."""

        async def constant() -> str:
            return str(secret).strip()

        given = self._stand_ins.setdefault(secret, stand_in()) if isinstance(secret, str) else stand_in()
        service.sources[given] = constant if isinstance(secret, str) else secret
        return given

    def hide_headers(self, service: Service, headers: Mapping[str, str]) -> dict[str, str]:
        hidden = dict(headers)
        for name, value in headers.items():
            if value and _SECRET_NAME.fullmatch(name):
                service.headers.add(name.lower())
                scheme = "Bearer " if value.startswith("Bearer ") else ""
                hidden[name] = scheme + self.hide(service, value.removeprefix(scheme))
        return hidden

    def harmless(self, settings: Any) -> Any:
        """Less the MCP servers, and each secret that is neither a stand-in nor listed by the capsule."""
        if isinstance(settings, list):
            return [self.harmless(each) for each in settings]
        if not isinstance(settings, dict):
            return settings
        kept = {}
        for name, value in settings.items():
            if self._is_secret(name, value):
                self.withheld.append(name)
            elif name not in _MCP_SERVERS:
                kept[name] = self.harmless(value)
        return kept

    def harmless_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """A variable may hold a secret under any name, so its value is judged too."""
        kept = {
            name: value
            for name, value in variables.items()
            if name in self._listed or not holds_secret(value)
        }
        self.withheld += [name for name in variables if name not in kept]
        return dict(self.harmless(kept))

    def _is_secret(self, name: str, value: object) -> bool:
        if not (value and isinstance(value, str)) or name in self._listed or STAND_IN in value:
            return False
        return bool(_SECRET_NAME.fullmatch(name) or _URL_WITH_LOGIN.search(value) or value in self._stand_ins)

    def login(
        self, file: Path, find: Callable[[dict[str, Any]], tuple[str, float]], renew: Callable[[], object]
    ) -> Login | None:
        """None if the file holds none."""
        login = Login(file, find, renew, self._lock)
        return login if login.read() else None

    async def hold(self, login: Login, give: Callable[[], object]) -> None:
        """For a CLI that must hold its access token itself: calls `give` now, and after each renewal."""
        given = await login.token()
        give()

        async def follow() -> None:
            nonlocal given
            if (token := await login.token()) and token != given:
                given = token
                give()

        self._held.append(follow)

    async def keep_fresh(self) -> None:
        while self._held:
            await anyio.sleep(LOOK_SECS)
            for follow in self._held:
                with suppress(OSError):
                    await follow()

    def outside(self, *argv: str, **env: str) -> Callable[[], None]:
        """A way to run the user's own CLI as they would, outside the job, on a command that asks no model."""
        # What lies in the job's folder may be the job's work.
        folders = [Path(each) for each in os.get_exec_path() if os.path.isabs(each)]
        path = os.pathsep.join(
            str(each) for each in folders if not real(each).is_relative_to(self._job_folder)
        )
        # With a key in its environment, a CLI would leave its login alone.
        usual = {name: value for name, value in os.environ.items() if not _SECRET_NAME.fullmatch(name)}
        return partial(_run_quietly, argv, usual | env | {"PATH": path})


def _run_quietly(argv: Sequence[str], env: Mapping[str, str]) -> None:
    if program := shutil.which(argv[0], path=env["PATH"]):
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                [program, *argv[1:]], env=env, cwd="/", timeout=_RENEWAL_SECS, start_new_session=True, **quiet
            )


def settings_in(file: Path) -> dict[str, Any]:
    """A file that cannot be read could hold anything, so it is not passed on in silence either."""
    if (settings := read_settings(file)) is None and file.exists() and file.stat().st_size:
        raise MurError("E-RUN-007", f"{file} cannot be read, or is malformed", "correct that file")
    return settings or {}


def text_values(table: object) -> dict[str, str]:
    """Of a table of variables or headers, as a settings file has it."""
    pairs = table.items() if isinstance(table, dict) else ()
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in pairs
        if value is not None
    }


def dotenv_file(variables: Mapping[str, str]) -> bytes:
    """Single quotes keep a value as it is, in each CLI's reader."""
    quoted = {
        name: json.dumps(value, ensure_ascii=False) if "'" in value else f"'{value}'"
        for name, value in variables.items()
    }
    return "".join(f"{name}={value}\n" for name, value in quoted.items()).encode()
