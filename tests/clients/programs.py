"""Each real CLI: the files that point it at the scripted model, and its own names for its tools."""

import json

from tests.clients.scripted import Reply

KEY = "made-up-key"
# Offline, opencode would wait for these.
NO_DOWNLOADS = {
    f"OPENCODE_DISABLE_{what}": "1" for what in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


class Claude:
    name, client = "claude", "claude-code"

    def set_up(self, home, url, key=KEY, **env):
        env |= {"ANTHROPIC_BASE_URL": url, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        env = {"CLAUDE_CODE_MAX_RETRIES": "2"} | env | ({"ANTHROPIC_API_KEY": key} if key else {})
        write(home / ".claude/settings.json", {"env": env})

    def runs(self, command, text=""):
        return Reply(text, ("Bash", {"command": command}))

    def writes(self, path, content):
        return Reply(call=("Write", {"file_path": path, "content": content}))


class Codex:
    name, client = "codex", "codex"

    def set_up(self, home, url, key=KEY):
        provider = f'name = "scripted"\nbase_url = "{url}/v1"\nrequires_openai_auth = true\n'
        retries = "request_max_retries = 1\nstream_max_retries = 1\n"
        top = 'model = "gpt-5.5"\nmodel_provider = "scripted"\nanalytics.enabled = false\n'
        write(home / ".codex/config.toml", f"{top}[model_providers.scripted]\n{provider}{retries}")
        if key:
            write(home / ".codex/auth.json", {"OPENAI_API_KEY": key})

    def runs(self, command, text=""):
        return Reply(text, ("exec_command", {"cmd": command}))

    def writes(self, path, content):
        patch = f"*** Begin Patch\n*** Add File: {path}\n+{content.rstrip()}\n*** End Patch\n"
        return Reply(call=("apply_patch", patch))


class Gemini:
    name, client = "gemini", "gemini"

    def set_up(self, home, url, key=KEY):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "model": {"name": "gemini-2.5-pro"},
            "general": {"maxAttempts": 2},
            "privacy": {"usageStatisticsEnabled": False},
        }
        write(home / ".gemini/settings.json", f"// It allows comments.\n{json.dumps(settings)}")
        write(home / ".gemini/.env", f"GOOGLE_GEMINI_BASE_URL={url}\nGEMINI_API_KEY={key or ''}\n")

    def runs(self, command, text=""):
        return Reply(text, ("run_shell_command", {"command": command}))

    def writes(self, path, content):
        return Reply(call=("write_file", {"file_path": path, "content": content}))


class Opencode:
    name, client = "opencode", "opencode"

    def set_up(self, home, url, key=KEY):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1"},
            "models": {
                "m": {
                    "cost": {"input": 3, "output": 15},
                    "limit": {"context": 99000, "output": 9000},
                    "modalities": {"input": ["text", "image"], "output": ["text"]},
                }
            },
        }
        settings = {"model": "scripted/m", "provider": {"scripted": provider}}
        write(home / ".config/opencode/opencode.json", settings)
        if key:
            write(home / ".local/share/opencode/auth.json", {"scripted": {"type": "api", "key": key}})

    def runs(self, command, text=""):
        return Reply(text, ("bash", {"command": command, "description": "A command"}))

    def writes(self, path, content):
        return Reply(call=("write", {"filePath": path, "content": content}))


PROGRAMS = {program.name: program for program in (Claude(), Codex(), Gemini(), Opencode())}
