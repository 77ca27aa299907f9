"""Gemini CLI: `gemini --acp`."""

import hashlib
import json
import math
import os
import pwd
import re
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from mur_mcp.agent_clis.base import AgentCli, CliLaunch, Files, Setup, found
from mur_mcp.agent_clis.keys import Keys, Service, Source, dotenv_file, settings_in, text_values
from mur_mcp.agent_clis.reports import Json
from mur_mcp.config.agent_clis import GEMINI
from mur_mcp.config.yaml_file import merged
from mur_mcp.models.draft import Draft, StreamError
from mur_mcp.models.messages import Ending, ModelRequest
from mur_mcp.models.prices import Usage

# By its way to sign in: the variable for the secret, the one for the address, and the usual address.
_WAYS = {
    "gemini-api-key": (
        "GEMINI_API_KEY",
        "GOOGLE_GEMINI_BASE_URL",
        "https://generativelanguage.googleapis.com",
    ),
    "vertex-ai": ("GOOGLE_API_KEY", "GOOGLE_VERTEX_BASE_URL", "https://aiplatform.googleapis.com"),
    "oauth-personal": (
        "GOOGLE_CLOUD_ACCESS_TOKEN",
        "CODE_ASSIST_ENDPOINT",
        "https://cloudcode-pa.googleapis.com",
    ),
}
_UNATTENDED = {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true", "NO_BROWSER": "true"}
# Unless the rule has a pattern, it still runs the commands that it thinks harmless without asking.
_ASK_ALWAYS = b'[[rule]]\ntoolName = "*"\nargsPattern = "."\ndecision = "ask_user"\npriority = 0\n'


class Gemini(AgentCli):
    """Its state folder is GEMINI_CLI_HOME, in which it keeps `.gemini`."""

    sign_in = (
        "run `gemini` and sign in, or set GEMINI_API_KEY for the server and list it in capabilities.env.allow"
    )

    def shared(self) -> Files:
        return found(GEMINI.path(), "*.md agents commands hooks skills", ".gemini")

    async def setup(self, launch: CliLaunch, keys: Keys) -> Setup:
        settings = settings_in(GEMINI.path() / "settings.json")
        own = text_values(settings_in(GEMINI.path() / ".env"))
        env = await _stand_ins(keys, own | keys.variables, settings)
        for name in (*env, *(way[0] for way in _WAYS.values())):
            keys.variables.pop(name, None)
            own.pop(name, None)
        env |= _UNATTENDED | {"GEMINI_CLI_HOME": str(launch.state.path)}
        env |= {"GEMINI_SANDBOX": "false"} if launch.confined else {}
        files: dict[str, Path | bytes] = {
            **found(GEMINI.path(), "google_accounts.json installation_id policies/*.toml", ".gemini")
        }
        # A job may have no terminal to give to its commands.
        quiet = merged(keys.harmless(settings), {"tools": {"shell": {"enableInteractiveShell": False}}})
        files |= {
            ".gemini/settings.json": json.dumps(quiet).encode(),
            ".gemini/.env": dotenv_file(keys.harmless_variables(own)),
        }
        if launch.restricted:
            files[".gemini/policies/mur-mcp.toml"] = _ASK_ALWAYS
        # An empty list would allow them all.
        args = ["--allowed-mcp-server-names=none"]
        args += ["-m", launch.model.model] if launch.model.model else []
        return Setup(env, args, files, mode="default")


async def _stand_ins(keys: Keys, env: dict[str, str], settings: Json) -> dict[str, str]:
    """The variables that lead it to the gateway. None, where it signs in by a way that we do not hold."""
    chosen = settings.get("security", {}).get("auth", {}).get("selectedType") or "gemini-api-key"
    way = "gemini-api-key" if chosen == "gateway" else chosen
    if way not in _WAYS:
        return {}
    name, url_name, usual = _WAYS[way]
    secret: str | Source | None = env.get(name)
    given, service = dict[str, str](), Service()
    if way == "oauth-personal":
        renew = keys.outside("gemini", "--list-extensions", GEMINI_SANDBOX="false", **_UNATTENDED)
        login = keys.login(GEMINI.path() / "oauth_creds.json", _access_token, renew)
        secret, given = secret or (login.token if login else None), {"GOOGLE_GENAI_USE_GCA": "true"}
    elif way == "gemini-api-key":
        secret = secret or _typed_key()
    if not secret:
        return {}
    if pairs := env.get("GEMINI_CLI_CUSTOM_HEADERS"):
        split = (pair.partition(":") for pair in re.split(r",(?=\s*[^,:]+:)", pairs))
        hidden = keys.hide_headers(service, {header.strip(): value.strip() for header, _, value in split})
        given["GEMINI_CLI_CUSTOM_HEADERS"] = ",".join(map(":".join, hidden.items()))
    await keys.open(env.get(url_name) or usual, service, env)
    return given | {name: keys.hide(service, secret), url_name: service.url}


def _access_token(login: Json) -> tuple[str, float]:
    return login["access_token"], (login.get("expiry_date") or math.inf) / 1000


def _typed_key() -> str | None:
    """With no keychain, it keeps the key from its sign-in dialog in a file, sealed by the machine's name."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    with suppress(OSError, ValueError, LookupError, TypeError, InvalidTag):
        nonce, tag, sealed = map(
            bytes.fromhex, (GEMINI.path() / "gemini-credentials.json").read_text().split(":")
        )
        salt = f"{socket.gethostname()}-{pwd.getpwuid(os.geteuid()).pw_name}-gemini-cli"
        key = hashlib.scrypt(b"gemini-cli-oauth", salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=32)
        entries = json.loads(AESGCM(key).decrypt(nonce, sealed + tag, None))
        return str(json.loads(entries["gemini-cli-api-key"]["default-api-key"])["token"]["accessToken"])
    return None


class GeminiDraft(Draft):
    """A reply in Gemini's own format, which we only overhear. A subscription's lies in `response`."""

    ENDINGS: ClassVar[dict[str, Ending]] = {
        "STOP": "end_turn",
        "MAX_TOKENS": "max_tokens",
        **dict.fromkeys(("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII"), "refusal"),
    }

    def feed(self, event: Json) -> None:
        if error := event.get("error"):
            raise StreamError(json.dumps(error))
        reply = event.get("response", event)
        for candidate in reply.get("candidates", ())[:1]:
            self.chars += sum(
                len(part.get("text", " ")) for part in candidate.get("content", {}).get("parts", ())
            )
            self.finish_reason = candidate.get("finishReason") or self.finish_reason
        if reply.get("promptFeedback", {}).get("blockReason"):
            self.finish_reason = "SAFETY"
        if counts := Counter(reply.get("usageMetadata")):
            output = counts["candidatesTokenCount"] + counts["thoughtsTokenCount"]
            self.usage = Usage(counts["promptTokenCount"], output, counts["cachedContentTokenCount"])

    def feed_whole(self, response: Json) -> None:
        self.feed(response)

    def body(self, request: ModelRequest) -> Json:
        raise NotImplementedError("only the CLI asks in this format")

    def private(self) -> object:
        return None
