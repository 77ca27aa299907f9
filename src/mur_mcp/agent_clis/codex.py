"""Codex: `codex exec --json`, and the session file in which it records each request's tokens."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import tomli_w

from mur_mcp.agent_clis.base import AgentCli, CliLaunch, Files, Setup, StateFolder, found
from mur_mcp.agent_clis.keys import Keys, Service, claims_of, dotenv_file, settings_in, text_values
from mur_mcp.agent_clis.reports import CliEnding, Json, JsonLines, Reporter, Transcript, Verdict
from mur_mcp.config.agent_clis import CODEX, read_settings
from mur_mcp.models.prices import Usage

_VERDICTS: dict[str, Verdict] = {
    "max_output_tokens": "max_tokens",
    "stream disconnected before completion: (?!error sending)": "interrupted",
    "401 Unauthorized|(sign|log) in again": "no_login",
}
_OPENAI = "https://api.openai.com/v1"
_KEYS = ("CODEX_API_KEY", "OPENAI_API_KEY")
_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens")


class Codex(AgentCli):
    """Its state folder is CODEX_HOME."""

    sign_in = (
        'run `codex login` with cli_auth_credentials_store = "file", '
        "or set CODEX_API_KEY for the server and list it in capabilities.env.allow"
    )

    def shared(self) -> Files:
        return found(CODEX.path(), "*.md agents prompts rules skills")

    def users_session(self, session: str) -> Files:
        return found(CODEX.path(), _session_file(session))

    async def setup(self, launch: CliLaunch, keys: Keys) -> Setup:
        files, env = await _settings(launch.state, keys)
        env["CODEX_HOME"] = str(launch.state.path)
        # Its own sandbox cannot start inside ours, so it is on only where ours is not.
        if launch.model.transport == "acp":
            return Setup(env, files=files, mode="agent-full-access" if launch.confined else None)
        args = ["exec", "--json", "--skip-git-repo-check"]
        args += ["-s", "danger-full-access" if launch.confined else "workspace-write"]
        # A login shell would take its PATH from /etc/profile. Plugins bring MCP servers of their own.
        settings = ["allow_login_shell=false", 'approval_policy="never"', "features.plugins=false"]
        args += [word for setting in settings for word in ("-c", setting)]
        args += ["-m", launch.model.model] if launch.model.model else []
        args += ["resume", launch.resume] if launch.resume else []
        return Setup(env, [*args, "-"], files, stdin=launch.first_words)

    def transcript(self, launch: CliLaunch, report: Reporter) -> Transcript:
        return _CodexTranscript(launch, report)


def _session_file(session: str) -> str:
    return f"sessions/*/*/*/rollout-*-{session}.jsonl"


async def _settings(state: StateFolder, keys: Keys) -> tuple[dict[str, bytes], dict[str, str]]:
    """Its files and variables, with a gateway for each provider that has a key."""
    configs = {name: settings_in(file) for name, file in found(CODEX.path(), "*.toml").items()}
    own, auth = (
        text_values(settings_in(CODEX.path() / ".env")),
        read_settings(CODEX.path() / "auth.json") or {},
    )
    env, given, files = keys.variables | own, dict[str, str](), dict[str, bytes]()
    stored = auth.get("OPENAI_API_KEY") if auth.get("auth_mode") != "chatgpt" else None
    main = configs.setdefault("config.toml", {})
    # Those that its own key, the one from `codex login`, is meant for.
    signed_in: list[Service] = []
    for provider in (
        each for config in configs.values() for each in config.get("model_providers", {}).values()
    ):
        if provider.get("base_url") and (
            stored or env.get("CODEX_API_KEY") or not provider.get("requires_openai_auth")
        ):
            service = await keys.open(provider["base_url"], Service(), env)
            provider["base_url"] = service.url
            given |= _hide_providers_keys(keys, service, provider, env)
            signed_in += [service] if provider.get("requires_openai_auth") else []
    unclaimed = {name: env[name] for name in _KEYS if env.get(name) and name not in given}
    if stored or "CODEX_API_KEY" in unclaimed or not auth.get("tokens"):
        for config in (each for each in configs.values() if each is main or "openai_base_url" in each):
            signed_in.append(await keys.open(config.get("openai_base_url", _OPENAI), Service(), env))
            config["openai_base_url"] = signed_in[-1].url
    for service in signed_in:
        given |= {name: keys.hide(service, key) for name, key in unclaimed.items()}
        if stored:
            files["auth.json"] = json.dumps({"OPENAI_API_KEY": keys.hide(service, stored)}).encode()
    renew = keys.outside("codex", "debug", "models")
    if not signed_in and (login := keys.login(CODEX.path() / "auth.json", _access_token, renew)):
        await keys.hold(login, lambda: state.write("auth.json", _without_refresh(login.file)))
    for name in (*given, *_KEYS):
        keys.variables.pop(name, None)
        own.pop(name, None)
    files |= {name: tomli_w.dumps(keys.harmless(config)).encode() for name, config in configs.items()}
    return files | {".env": dotenv_file(keys.harmless_variables(own))}, given


def _hide_providers_keys(
    keys: Keys, service: Service, provider: Json, env: Mapping[str, str]
) -> dict[str, str]:
    """Returns the variables that now hold stand-ins."""
    if token := provider.get("experimental_bearer_token"):
        provider["experimental_bearer_token"] = keys.hide(service, token)
    from_variables = text_values(provider.pop("env_http_headers", None)).items()
    headers = text_values(provider.get("http_headers")) | {
        header: env[name] for header, name in from_variables if env.get(name)
    }
    provider["http_headers"] = keys.hide_headers(service, headers)
    name = provider.get("env_key", "")
    return {name: keys.hide(service, env[name])} if env.get(name) else {}


def _access_token(auth: Json) -> tuple[str, float]:
    token = auth["tokens"]["access_token"]
    return token, claims_of(token)["exp"]


def _without_refresh(file: Path) -> bytes:
    """A ChatGPT login that ends with its access token. A signed id token could buy an API key."""
    auth = read_settings(file) or {}
    tokens = text_values(auth.get("tokens"))
    kept: Json = {name: tokens[name] for name in ("access_token", "account_id") if name in tokens}
    kept |= {"id_token": f"{tokens.get('id_token', '').rpartition('.')[0]}.unsigned", "refresh_token": ""}
    return json.dumps({"tokens": kept, "last_refresh": datetime.now(UTC).isoformat()}).encode()


class _CodexTranscript(Transcript):
    def __init__(self, launch: CliLaunch, report: Reporter) -> None:
        self._state, self._model, self._session = launch.state, launch.model.model, launch.resume
        self._ended: CliEnding | None = None
        self._last_error = ""
        # Its events do not mark replies, so one is taken to begin with whatever follows a finished call.
        self._between_replies = True
        self._calls: set[str] = set()
        self._records, self._file, self._offset = JsonLines(self._recorded), "", 0
        self._totals = [0] * len(_COUNTS)
        # Totals run through the whole session, and the earlier runs' share is paid for.
        self._report, self._counting = report, False
        self.catch_up()
        self._counting = True

    def take(self, event: Json) -> None:
        self.catch_up()
        match event["type"]:
            case "thread.started":
                self._session = event["thread_id"]
                self._report.opened(event["thread_id"])
            case "item.started" | "item.completed" if event["item"]["type"] not in ("error", "todo_list"):
                self._item(event["item"], finished=event["type"] == "item.completed")
            case "turn.completed":
                self._ended = CliEnding("done")
                self._count(event.get("usage", {}))
            case "turn.failed":
                self._ended = _failure(event["error"]["message"])
            case "error":
                self._last_error = event["message"]
                if self._last_error.startswith("Reconnecting"):
                    self._report.retrying(self._last_error)

    def catch_up(self) -> None:
        if not self._file and self._session and re.fullmatch(r"[\w-]+", self._session):
            self._file = next(iter(found(self._state.path, _session_file(self._session))), "")
        while self._file and (data := self._state.read(self._file, self._offset)):
            self._offset += len(data)
            self._records.feed(data)

    def ending(self, stderr: str) -> CliEnding | None:
        if re.search("thread/resume.*(no rollout found|empty)", stderr):
            return CliEnding("no_session")
        return self._ended or (_failure(self._last_error) if self._last_error else None)

    def _item(self, item: Json, *, finished: bool) -> None:
        known = item.get("id") in self._calls
        if self._between_replies and not known:
            self._between_replies = False
            self._report.stepped()
        if item["type"] == "agent_message":
            self._report.said(item["text"])
        elif item["type"] != "reasoning":
            if not known:
                self._calls.add(item["id"])
                details = {key: item[key] for key in item.keys() & {"command", "changes", "tool", "query"}}
                self._report.called(item["type"], details)
            self._between_replies = finished

    def _recorded(self, record: Json) -> None:
        if record["type"] == "turn_context":
            self._model = record["payload"]["model"]
        elif record["payload"]["type"] == "token_count":
            self._count(record["payload"]["info"]["total_token_usage"])

    def _count(self, totals: Json) -> None:
        more = [max(0, totals.get(name, 0) - seen) for name, seen in zip(_COUNTS, self._totals, strict=True)]
        self._totals = [seen + count for seen, count in zip(self._totals, more, strict=True)]
        if any(more) and self._counting:
            self._report.used(self._model, Usage(more[0], more[1], cache_read=more[2]))


def _failure(message: str) -> CliEnding:
    verdicts = (verdict for pattern, verdict in _VERDICTS.items() if re.search(pattern, message))
    return CliEnding(next(verdicts, "failed"), message)
