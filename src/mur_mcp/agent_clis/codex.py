"""Codex: `codex exec --json`, and the session file in which it records each request's tokens."""

import json
import re

from mur_mcp.agent_clis.base import AgentCli, CliLaunch, Files, Setup, found
from mur_mcp.agent_clis.reports import CliEnding, Json, JsonLines, Reporter, Transcript, Verdict
from mur_mcp.config.agent_clis import CODEX, read_settings
from mur_mcp.models.prices import Usage

_VERDICTS: dict[str, Verdict] = {
    "max_output_tokens": "max_tokens",
    "stream disconnected before completion: (?!error sending)": "interrupted",
    "401 Unauthorized|(sign|log) in again": "no_login",
}
_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens")


class Codex(AgentCli):
    """Its state folder is CODEX_HOME."""

    sign_in = (
        'run `codex login` with cli_auth_credentials_store = "file", '
        "or set CODEX_API_KEY for the server and list it in capabilities.env.allow"
    )

    def shared(self) -> Files:
        return found(CODEX.path(), "*.md agents prompts rules skills")

    def logins(self) -> Files:
        return found(CODEX.path(), "auth.json")

    def users_session(self, session: str) -> Files:
        return found(CODEX.path(), _session_file(session))

    def setup(self, launch: CliLaunch) -> Setup:
        env, files = {"CODEX_HOME": str(launch.state.path)}, found(CODEX.path(), "*.toml .env")
        # Its own sandbox cannot start inside ours, so it is on only where ours is not.
        if launch.model.transport == "acp":
            return Setup(env, files=files, mode="agent-full-access" if launch.confined else None)
        args = ["exec", "--json", "--skip-git-repo-check"]
        args += ["-s", "danger-full-access" if launch.confined else "workspace-write"]
        # A login shell would take its PATH from /etc/profile. Plugins bring MCP servers of their own.
        settings = ["allow_login_shell=false", 'approval_policy="never"', "features.plugins=false"]
        args += [word for setting in (*settings, _without_mcp_servers()) for word in ("-c", setting)]
        args += ["-m", launch.model.model] if launch.model.model else []
        args += ["resume", launch.resume] if launch.resume else []
        return Setup(env, [*args, "-"], files, stdin=launch.first_words)

    def transcript(self, launch: CliLaunch, report: Reporter) -> Transcript:
        return _CodexTranscript(launch, report)


def _session_file(session: str) -> str:
    return f"sessions/*/*/*/rollout-*-{session}.jsonl"


def _without_mcp_servers() -> str:
    """Settings are merged, so each of the user's servers must be turned off by name."""
    names = (read_settings(CODEX.path() / "config.toml") or {}).get("mcp_servers", ())
    entries = (f"{json.dumps(name, ensure_ascii=False)}={{enabled=false}}" for name in names)
    return f"mcp_servers={{{','.join(entries)}}}"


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
