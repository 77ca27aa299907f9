"""opencode: `opencode acp`."""

import json
import os
import re
import secrets
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from string import Template

import anyio
import httpx2

from mur_mcp.agent_clis.base import AgentCli, CliLaunch, Files, Setup, StateFolder, found
from mur_mcp.agent_clis.keys import Keys, Service, claims_of, settings_in
from mur_mcp.agent_clis.reports import Json
from mur_mcp.config.agent_clis import OPENCODE_CACHE, OPENCODE_CONFIG, OPENCODE_DATA, read_settings
from mur_mcp.config.yaml_file import merged
from mur_mcp.files import real, write_whole

# Its permissions, for each kind of ACP tool call.
_PERMISSIONS = {
    "execute": ("bash",),
    "edit": ("edit",),
    "read": ("read",),
    "search": ("glob", "grep"),
    "fetch": ("webfetch", "websearch"),
}
# The addresses that its list of models leaves to each provider's library.
_USUAL = {
    "anthropic": "https://api.anthropic.com/v1",
    "openai": "https://api.openai.com/v1",
    "google": "https://generativelanguage.googleapis.com/v1beta",
    "cerebras": "https://api.cerebras.ai/v1",
    "cohere": "https://api.cohere.com/v2",
    "deepinfra": "https://api.deepinfra.com/v1",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "perplexity": "https://api.perplexity.ai",
    "togetherai": "https://api.together.xyz/v1",
    "xai": "https://api.x.ai/v1",
}
_COPILOT = "https://api.githubcopilot.com"
_REFERENCE = re.compile(r"\{(env|file):([^}]+)\}")


class Opencode(AgentCli):
    """Its state folder holds XDG_CONFIG_HOME and XDG_DATA_HOME."""

    sign_in = "run `opencode auth login`, or set the provider's key and list it in capabilities.env.allow"

    def shared(self) -> Files:
        return found(
            OPENCODE_CONFIG.path(), "*.md agent agents command commands skill skills", "config/opencode"
        )

    async def setup(self, launch: CliLaunch, keys: Keys) -> Setup:
        config: Json = {}
        for name in ("config.json", "opencode.json", "opencode.jsonc"):
            config = merged(config, settings_in(OPENCODE_CONFIG.path() / name))
        providers = _Providers(launch.state, keys, config.setdefault("provider", {}))
        files = await providers.hide_keys()
        files["config/opencode/opencode.json"] = json.dumps(keys.harmless(config)).encode()
        asked = [name for kind in launch.restricted for name in _PERMISSIONS.get(kind, ())]
        settings = {
            "permission": dict.fromkeys(asked, "ask"),
            "experimental": {"continue_loop_on_deny": True},
        }
        env = {
            "XDG_CONFIG_HOME": str(launch.state.path / "config"),
            "XDG_DATA_HOME": str(launch.state.path / "data"),
            "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            # It also serves HTTP on loopback, where any process could give it commands.
            "OPENCODE_SERVER_PASSWORD": secrets.token_urlsafe(),
        }
        env |= (
            {"OPENCODE_MODELS_PATH": str(launch.state.path / "models.json")} if "models.json" in files else {}
        )
        return Setup(env, files=files)


class _Providers:
    """Leads each provider that the user has set up to a gateway, in the config and in its list of models."""

    def __init__(self, state: StateFolder, keys: Keys, configured: Json) -> None:
        self._state, self._keys, self._configured = state, keys, configured
        self._env = dict(keys.variables)
        self._auth_file = OPENCODE_DATA.path() / "auth.json"
        self._auth = read_settings(self._auth_file) or {}
        self._given_auth: Json = {}
        self._catalog: Json = {}

    async def hide_keys(self) -> dict[str, bytes]:
        """Changes the config in place. Returns its list of models, if it has one."""
        self._catalog = await anyio.to_thread.run_sync(self._read_catalog, abandon_on_cancel=True)
        by_variable = [name for name in (*_USUAL, *self._catalog) if self._key_variable(name)]
        self._keys.variables.pop("OPENCODE_API_KEY", None)
        for name in dict.fromkeys([*self._configured, *self._auth, *by_variable]):
            await self._hide(name)
        self._write_auth()
        if login := self._keys.login(
            self._auth_file, _chatgpt_token, partial(_renew_chatgpt, self._auth_file)
        ):
            await self._keys.hold(login, self._write_auth)
        return {"models.json": json.dumps(self._catalog).encode()} if self._catalog else {}

    def _read_catalog(self) -> Json:
        file = OPENCODE_CACHE.path() / "models.json"
        keyed = {name for name, entry in self._auth.items() if entry.get("type") == "api"}
        keyed |= {"opencode"} if self._env.get("OPENCODE_API_KEY") else set()
        if not file.exists() and any(not self._own_url(name) for name in keyed - _USUAL.keys()):
            self._keys.outside("opencode", "models", "--refresh")()
        with suppress(OSError, ValueError, TypeError):
            return {**json.loads(file.read_bytes())}
        return {}

    def _own_url(self, name: str) -> str:
        entry = self._configured.get(name, {})
        return self._resolved(entry.get("options", {}).get("baseURL") or entry.get("api"))

    def _key_variable(self, name: str) -> str | None:
        names = self._configured.get(name, {}).get("env") or self._catalog.get(name, {}).get("env")
        usual = names or [f"{name.upper()}_API_KEY"]
        return next((each for each in usual if each.endswith("KEY") and self._env.get(each)), None)

    def _resolved(self, value: object) -> str:
        """With its `{env:NAME}` and `{file:PATH}` filled in. A variable must be listed by the capsule."""

        def filled(found: re.Match[str]) -> str:
            if found[1] == "env":
                return self._env.get(found[2], "")
            with suppress(OSError, ValueError):
                return (OPENCODE_CONFIG.path() / os.path.expanduser(found[2])).read_text().strip()
            return ""

        return _REFERENCE.sub(filled, value) if isinstance(value, str) else ""

    async def _hide(self, name: str) -> None:
        keys, auth, entry = self._keys, self._auth.get(name, {}), self._configured.get(name, {})
        options, variable, listed = (
            entry.get("options", {}),
            self._key_variable(name),
            self._catalog.get(name, {}),
        )
        key = self._resolved(options.get("apiKey")) or (
            auth.get("key") if auth.get("type") == "api" else None
        )
        key, own_url = key or self._env.get(variable or ""), self._own_url(name)
        if name.startswith("github-copilot") and auth.get("type") == "oauth":
            # What it calls a refresh token is a lasting GitHub token, which it sends with each request.
            host = re.sub("^https?://", "", auth.get("enterpriseUrl", "")).strip("/")
            key, own_url = (
                auth.get("refresh"),
                own_url or (f"https://copilot-api.{host}" if host else _COPILOT),
            )
        elif auth.get("type") == "oauth":
            return
        url = own_url or Template(listed.get("api", "")).safe_substitute(self._env) or _USUAL.get(name, "")
        if not url or "$" in url or not (key or own_url):
            keys.withheld += [f"the key for {name}, which needs options.baseURL"] if key else []
            return
        service = await keys.open(url, Service(name, _prices(listed) | _prices(entry)), self._env)
        for reference in _REFERENCE.finditer(json.dumps([options.get("apiKey"), options.get("headers")])):
            keys.variables.pop(reference[2], None)
        headers = {header: self._resolved(value) for header, value in options.get("headers", {}).items()}
        options["headers"] = keys.hide_headers(service, headers)
        self._configured[name] = entry | {"options": options}
        if own_url or not listed.get("api"):
            options["baseURL"] = service.url
        else:
            # Each of its models may have a path of its own there.
            theirs, ours = ("/".join(each.split("/")[:3]) for each in (listed["api"], service.url))
            self._catalog[name] = json.loads(json.dumps(listed).replace(f'"{theirs}', f'"{ours}'))
        if key:
            keys.variables.pop(variable or "", None)
            options["apiKey"] = given = keys.hide(service, key)
            if auth.get("type") == "oauth":
                self._given_auth[name] = auth | {"refresh": given, "access": given}
            elif auth:
                self._given_auth[name] = keys.harmless(auth | {"key": given})

    def _write_auth(self) -> None:
        """Any other OAuth login has its access token alone."""
        logins = (read_settings(self._auth_file) or {}).items()
        held = {name: each | {"refresh": ""} for name, each in logins if each.get("type") == "oauth"}
        self._state.write("data/opencode/auth.json", json.dumps(held | self._given_auth).encode())


def _prices(provider: Json) -> dict[str, dict[str, object]]:
    """opencode has them for a million tokens."""
    costs = {
        each.get("id", name): each["cost"]
        for name, each in provider.get("models", {}).items()
        if each.get("cost")
    }
    kinds = ("input", "output", "cache_read", "cache_write")
    return {
        model: {f"{kind}_cost_per_1k": cost[kind] / 1000 for kind in kinds if kind in cost}
        for model, cost in costs.items()
    }


def _chatgpt_token(auth: Json) -> tuple[str, float]:
    return auth["openai"]["access"], auth["openai"]["expires"] / 1000


def _renew_chatgpt(file: Path) -> None:
    """opencode renews only on its way to the model, so this asks whoever issued the token, as it would."""
    with suppress(httpx2.HTTPError, OSError, LookupError, TypeError, ValueError):
        login = json.loads(file.read_bytes())["openai"]
        claims = claims_of(login["access"])
        form = {
            "grant_type": "refresh_token",
            "refresh_token": login["refresh"],
            "client_id": claims["client_id"],
        }
        url = f"{claims['iss'].rstrip('/')}/oauth/token"
        tokens = httpx2.post(url, data=form, timeout=30).raise_for_status().json()
        login |= {"access": tokens["access_token"], "refresh": tokens.get("refresh_token", login["refresh"])}
        login["expires"] = int(time.time() + tokens.get("expires_in", 3600)) * 1000
        write_whole(
            real(file),
            json.dumps(json.loads(file.read_bytes()) | {"openai": login}, indent=2).encode(),
            durable=True,
        )
