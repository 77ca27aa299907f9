"""Claude Code: `claude -p`, with its stream-json events."""

import json
import math
import re
import time
from collections import Counter
from string import Template

from mur_mcp.agent_clis.base import AgentCli, CliLaunch, Files, Setup, found
from mur_mcp.agent_clis.keys import Keys, Service, Source, settings_in, text_values
from mur_mcp.agent_clis.reports import CliEnding, Json, Reporter, Transcript, Verdict
from mur_mcp.config.agent_clis import CLAUDE, CLAUDE_ACCOUNT, read_settings
from mur_mcp.config.secrets import read_secret
from mur_mcp.models.prices import Usage
from mur_mcp.sandbox.network.variables import without_proxy

# For each way to reach the model: the variables for its keys, the one for its address, and the usual address.
_ANTHROPIC = "ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "https://api.anthropic.com"
_CLOUDS = {
    "BEDROCK": (
        "AWS_BEARER_TOKEN_BEDROCK",
        "ANTHROPIC_BEDROCK_BASE_URL",
        "https://bedrock-runtime.$AWS_REGION.amazonaws.com",
    ),
    "FOUNDRY": (
        "ANTHROPIC_FOUNDRY_API_KEY ANTHROPIC_FOUNDRY_AUTH_TOKEN",
        "ANTHROPIC_FOUNDRY_BASE_URL",
        "https://$ANTHROPIC_FOUNDRY_RESOURCE.services.ai.azure.com/anthropic",
    ),
    "VERTEX": ("", "", ""),
}
_KEYS = [name for way in (_ANTHROPIC, *_CLOUDS.values()) for name in way[0].split()] + [
    "CLAUDE_CODE_OAUTH_TOKEN"
]
_TRUE = ("1", "true", "yes", "on")
_PLAN = {"subscriptionType": "CLAUDE_CODE_SUBSCRIPTION_TYPE", "rateLimitTier": "CLAUDE_CODE_RATE_LIMIT_TIER"}
# Elsewhere on the same origin, a subscription's token can make an API key.
_MODEL_PATHS = re.compile(r"/v1/(messages|models)(/[\w-]+)?")
_HELPER_SECS = 300
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# By a result's subtype, or by the error of the message before it.
_VERDICTS: dict[str, Verdict] = {
    "error_max_turns": "max_turns",
    "error_max_budget_usd": "cost_usd",
    "max_output_tokens": "max_tokens",
    "authentication_failed": "no_login",
}


class Claude(AgentCli):
    """Its state folder is CLAUDE_CONFIG_DIR."""

    sign_in = (
        "run `claude` and /login; if the login is in the macOS Keychain, run `claude setup-token`, "
        "set CLAUDE_CODE_OAUTH_TOKEN for the server and list it in capabilities.env.allow"
    )

    def shared(self) -> Files:
        files = found(CLAUDE.path(), "*.md *.sh agents commands hooks output-styles plugins rules skills")
        # The script that prints the key may have it written in.
        helper = str((read_settings(CLAUDE.path() / "settings.json") or {}).get("apiKeyHelper"))
        return {name: path for name, path in files.items() if not (path.is_file() and name in helper)}

    def users_session(self, session: str) -> Files:
        """A session in the user's own folder, where a job in a store of schema 1 kept it."""
        return found(CLAUDE.path(), f"projects/*/{session}.jsonl")

    async def setup(self, launch: CliLaunch, keys: Keys) -> Setup:
        settings = settings_in(CLAUDE.path() / "settings.json")
        account = read_settings(CLAUDE_ACCOUNT.path() / ".claude.json") or {}
        own = text_values(settings.get("env"))
        given = await _stand_ins(keys, keys.variables | own, settings, account)
        for name in (*given, *_KEYS):
            keys.variables.pop(name, None)
            own.pop(name, None)
        if given.get("ANTHROPIC_FOUNDRY_BASE_URL"):  # it refuses to have both
            given["ANTHROPIC_FOUNDRY_RESOURCE"] = own["ANTHROPIC_FOUNDRY_RESOURCE"] = ""
        if "NO_PROXY" in own or "no_proxy" in own:
            own = without_proxy(own)
        settings |= {"env": keys.harmless_variables(own)} if "env" in settings else {}
        # Its other projects are not the job's business, and it remembers the end of each key.
        account = {
            name: each
            for name, each in account.items()
            if name not in ("projects", "customApiKeyResponses", "primaryApiKey")
        }
        kept = {"settings.json": settings, ".claude.json": account}
        files = {name: json.dumps(keys.harmless(each)).encode() for name, each in kept.items() if each}
        env = given | {"CLAUDE_CONFIG_DIR": str(launch.state.path), "DISABLE_AUTOUPDATER": "1"}
        if launch.model.transport == "acp":
            return Setup(env, files=files, mode="default")
        args = ["-p", "--output-format", "stream-json", "--verbose", "--include-partial-messages"]
        args += ["--strict-mcp-config", "--permission-mode", "acceptEdits"]
        args += ["--disallowedTools" if "execute" in launch.restricted else "--allowedTools", "Bash"]
        options = {
            "model": launch.model.model,
            "append-system-prompt": launch.system,
            "resume": launch.resume,
            "max-turns": launch.max_turns,
            "max-budget-usd": launch.budget_usd,
        }
        args += [word for name, value in options.items() if value for word in (f"--{name}", str(value))]
        return Setup(env, args, files, stdin=launch.prompt)

    def transcript(self, launch: CliLaunch, report: Reporter) -> Transcript:
        return _ClaudeTranscript(report)


async def _stand_ins(keys: Keys, env: dict[str, str], settings: Json, account: Json) -> dict[str, str]:
    """The variables that lead it to the gateway, for the one way to sign in that it would choose."""
    helper = settings.pop("apiKeyHelper", None)
    cloud = next((name for name in _CLOUDS if env.get(f"CLAUDE_CODE_USE_{name}", "").lower() in _TRUE), None)
    names, url_name, usual = _CLOUDS[cloud] if cloud else _ANTHROPIC
    secrets: dict[str, str | Source] = {name: env[name] for name in names.split() if env.get(name)}
    given, service = dict[str, str](), Service()
    if cloud and not secrets:
        return {}  # it signs each request itself
    if not secrets and not helper:
        renew = keys.outside("claude", "auth", "status")
        if token := env.get("CLAUDE_CODE_OAUTH_TOKEN"):
            secrets, service.paths = {"CLAUDE_CODE_OAUTH_TOKEN": token}, _MODEL_PATHS
        elif key := account.get("primaryApiKey"):
            secrets = {"ANTHROPIC_API_KEY": key}
        elif login := keys.login(CLAUDE.path() / ".credentials.json", _access_token, renew):
            secrets, service.paths = {"CLAUDE_CODE_OAUTH_TOKEN": login.token}, _MODEL_PATHS
            plan = text_values((read_settings(login.file) or {}).get("claudeAiOauth"))
            given = {variable: plan[name] for name, variable in _PLAN.items() if name in plan}
    elif not secrets:
        settings["apiKeyHelper"] = f"echo {keys.hide(service, _from_helper(helper))}"
    given |= {name: keys.hide(service, secret) for name, secret in secrets.items()}
    if lines := env.get("ANTHROPIC_CUSTOM_HEADERS"):
        headers = {
            name.strip(): value.strip()
            for name, _, value in (line.partition(":") for line in lines.splitlines())
        }
        hidden = keys.hide_headers(service, headers)
        given["ANTHROPIC_CUSTOM_HEADERS"] = "\n".join(
            f"{name}: {value}" for name, value in hidden.items() if name
        )
    url = env.get(url_name) or Template(usual).safe_substitute({"AWS_REGION": "us-east-1"} | env)
    return given | {url_name: (await keys.open(url, service, env)).url}


def _access_token(credentials: Json) -> tuple[str, float]:
    login = credentials["claudeAiOauth"]
    return login["accessToken"], (login.get("expiresAt") or math.inf) / 1000


def _from_helper(command: str) -> Source:
    """A helper's keys may be short-lived, so it is asked again as often as claude would."""
    key, read_at = "", -math.inf

    async def source() -> str:
        nonlocal key, read_at
        if time.time() > read_at + _HELPER_SECS:
            key, read_at = await read_secret(f"cmd:{command}", "the key from apiKeyHelper"), time.time()
        return key

    return source


def _counts(usage: Json) -> Counter[str]:
    return Counter({name: usage[name] for name in _COUNTS if usage.get(name)})


class _ClaudeTranscript(Transcript):
    def __init__(self, report: Reporter) -> None:
        self._report = report
        self._ended: CliEnding | None = None
        self._message: Json = {}
        # The whole text blocks since the last tool result. A reply that was cut goes on in a new message.
        self._answer = ""
        self._streaming = self._unfinished = False
        self._error = ""
        self._counted: Counter[str] = Counter()

    def take(self, event: Json) -> None:
        if session := event.get("session_id"):
            self._report.opened(session)
        own = not event.get("parent_tool_use_id")
        match event["type"], event.get("subtype"):
            case "stream_event", _ if own:
                self._streamed(event["event"])
            case "assistant", _ if event.get("error") or event["message"].get("model") == "<synthetic>":
                self._error = event.get("error", "")
            case "assistant", _:
                self._blocks(event, own)
            case "user", _ if own and "tool_use_id" in event["message"]["content"][0]:
                self._answer = ""
            case "system", "api_retry":
                why = event.get("error_status") or event["error"]
                self._report.retrying(f"{why}, attempt {event['attempt']} of {event['max_retries']}")
            case "system", "permission_denied":
                self._report.refused(event["tool_name"])
            case "result", _:
                self._result(event)

    def ending(self, stderr: str) -> CliEnding | None:
        if self._answer and not self._streaming:
            self._report.said(self._answer)
        return CliEnding("no_session") if "No conversation found with session ID" in stderr else self._ended

    def _begin(self, message: Json) -> None:
        if not self._unfinished:
            self._report.stepped()
        self._message, self._streaming, self._error, self._ended = message, False, "", None

    def _streamed(self, event: Json) -> None:
        if event["type"] == "message_start":
            self._begin(event["message"])
            self._unfinished = True
        elif event["type"] == "message_delta":
            self._unfinished = False
            self._use(_counts(self._message["usage"]) | _counts(event["usage"]))
        elif text := event.get("delta", {}).get("text"):
            self._report.said(text if self._streaming else self._answer + text, fresh=not self._streaming)
            self._streaming = True

    def _blocks(self, event: Json, own: bool) -> None:
        message = event["message"]
        if event.get("aborted"):
            return
        if own and (not self._message or message.get("id") != self._message.get("id")):
            self._begin(message)
            self._unfinished = False
        for block in message["content"]:
            if block["type"] == "tool_use":
                self._report.called(block["name"], block["input"])
            elif block["type"] == "text" and own:
                self._answer, self._streaming = self._answer + block["text"], False
                self._report.said(f"{self._answer}\n")

    def _use(self, counts: Counter[str]) -> None:
        self._counted += counts
        fresh, output, read, written = (counts[name] for name in _COUNTS)
        usage = Usage(fresh + read + written, output, read, written)
        self._report.used(self._message.get("model", ""), usage, charged_later=True)

    def _result(self, event: Json) -> None:
        subtype, text = event.get("subtype", "success"), event.get("result") or ""
        if subtype == "success" and not event.get("is_error"):
            self._ended = CliEnding("done")
            if answer := self._answer if self._answer.rstrip().endswith(text.strip()) else text:
                self._report.said(answer)
        else:
            cut: Verdict = "interrupted" if self._unfinished and self._streaming else "failed"
            verdict = _VERDICTS.get(subtype) or _VERDICTS.get(self._error, cut)
            self._ended = CliEnding(verdict, text or str(event.get("errors") or subtype))
        for denial in event.get("permission_denials", ()):
            self._report.refused(denial["tool_name"])
        self._settle_up(event)
        self._answer, self._counted = "", Counter()

    def _settle_up(self, result: Json) -> None:
        """Retried and unstreamed requests show only in the result."""
        if rest := _counts(result.get("usage", {})) - self._counted:
            self._use(rest)
        # Where there are both, total_cost_usd includes the session's earlier runs.
        if models := result.get("model_usage_since_last_result"):
            self._report.charged(sum(model["costUSD"] for model in models.values()))
        elif self._counted and "total_cost_usd" in result:
            self._report.charged(result["total_cost_usd"])
