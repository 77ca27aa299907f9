"""Gemini CLI: `gemini --acp`."""

import json
from pathlib import Path

from mur_mcp.agent_clis.base import AgentCli, CliLaunch, Files, Setup, found
from mur_mcp.config.agent_clis import GEMINI, read_settings
from mur_mcp.config.yaml_file import merged

_SETTINGS = "settings.json .env google_accounts.json gemini-credentials.json installation_id"
# Unless the rule has a pattern, it still runs the commands that it thinks harmless without asking.
_ASK_ALWAYS = b'[[rule]]\ntoolName = "*"\nargsPattern = "."\ndecision = "ask_user"\npriority = 0\n'


class Gemini(AgentCli):
    """Its state folder is GEMINI_CLI_HOME, in which it keeps `.gemini`."""

    sign_in = (
        "run `gemini` and sign in, or set GEMINI_API_KEY for the server and list it in capabilities.env.allow"
    )

    def shared(self) -> Files:
        return found(GEMINI.path(), "*.md agents commands hooks skills", ".gemini")

    def logins(self) -> Files:
        return found(GEMINI.path(), "oauth_creds.json", ".gemini")

    def setup(self, launch: CliLaunch) -> Setup:
        env = {
            "GEMINI_CLI_HOME": str(launch.state.path),
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GEMINI_CLI_NO_RELAUNCH": "true",
            "NO_BROWSER": "true",
        } | ({"GEMINI_SANDBOX": "false"} if launch.confined else {})
        files: dict[str, Path | bytes] = {**found(GEMINI.path(), f"{_SETTINGS} policies/*.toml", ".gemini")}
        settings = read_settings(GEMINI.path() / "settings.json")
        if settings is not None or ".gemini/settings.json" not in files:
            # A job may have no terminal to give to its commands.
            quiet = merged(settings or {}, {"tools": {"shell": {"enableInteractiveShell": False}}})
            files[".gemini/settings.json"] = json.dumps(quiet).encode()
        if launch.restricted:
            files[".gemini/policies/mur-mcp.toml"] = _ASK_ALWAYS
        # An empty list would allow them all.
        args = ["--allowed-mcp-server-names=none"]
        args += ["-m", launch.model.model] if launch.model.model else []
        return Setup(env, args, files, mode="default")
