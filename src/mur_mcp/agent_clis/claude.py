"""Claude Code: `claude -p`, with its stream-json events."""

import json
from collections import Counter
from pathlib import Path

from mur_mcp.agent_clis.base import AgentCli, CliLaunch, Files, Setup, found
from mur_mcp.agent_clis.reports import CliEnding, Json, Reporter, Transcript, Verdict
from mur_mcp.config.agent_clis import CLAUDE, CLAUDE_ACCOUNT, read_settings
from mur_mcp.models.prices import Usage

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
        return found(CLAUDE.path(), "*.md *.sh agents commands hooks output-styles plugins rules skills")

    def logins(self) -> Files:
        return found(CLAUDE.path(), ".credentials.json")

    def users_session(self, session: str) -> Files:
        """A session in the user's own folder, where a job in a store of schema 1 kept it."""
        return found(CLAUDE.path(), f"projects/*/{session}.jsonl")

    def setup(self, launch: CliLaunch) -> Setup:
        env = {"CLAUDE_CONFIG_DIR": str(launch.state.path), "DISABLE_AUTOUPDATER": "1"}
        files: dict[str, Path | bytes] = {**found(CLAUDE.path(), "settings.json"), **_account()}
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


def _account() -> dict[str, bytes]:
    """.claude.json may hold the login. Its other projects and MCP servers are not the job's business."""
    account = read_settings(CLAUDE_ACCOUNT.path() / ".claude.json") or {}
    kept = {name: value for name, value in account.items() if name not in ("projects", "mcpServers")}
    return {".claude.json": json.dumps(kept).encode()} if kept else {}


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
