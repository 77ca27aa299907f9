"""Each real CLI works on a key or a login that its own commands cannot find.

The scripted model is the server's proxy here, so it receives what is meant for each provider's usual address.
"""

import json
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.clients.programs import PROGRAMS, write
from tests.clients.scripted import Reply, tokens
from tests.support.mur import files_holding

pytestmark = pytest.mark.clients

KEY, OTHER = "canary-key-5f0c2e7d9b1a4c63", "canary-other-3e8a1d6c"
OLD, NEW = tokens("canary-old", 1), tokens("renewed", 2**32)
HOSTS = (
    "api.anthropic.com platform.claude.com api.openai.com auth.openai.com chatgpt.com "
    "generativelanguage.googleapis.com cloudcode-pa.googleapis.com oauth2.googleapis.com www.googleapis.com "
    "models.opencode.ai api.githubcopilot.com listed.test"
)
# Its variables, those of every process and their arguments, its state, its home and the user's.
SEARCH = """
exec >$(mktemp found.XXXX) 2>/dev/null
env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
for place in $CLAUDE_CONFIG_DIR $CODEX_HOME $GEMINI_CLI_HOME $XDG_DATA_HOME $XDG_CONFIG_HOME ~ $1; do
  find -L $place -type f -size -20M -exec cat {} +
done
echo; echo the search has ended
"""


@pytest.fixture
def providers(mur, user, model):
    new = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = ",".join(f"DNS:{host}" for host in HOSTS.split())
    signed = f"-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
    for options in (
        "-subj /CN=ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem",
        f"-subj /CN=any {signed} -keyout any.key -out any.pem",
    ):
        subprocess.run(
            ["openssl", *f"{new} {options}".split()], cwd=mur.folder, check=True, capture_output=True
        )
    model.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    model.tls.load_cert_chain(mur.folder / "any.pem", mur.folder / "any.key")
    trusted = str(mur.folder / "ca.pem")
    mur.env |= {"HTTPS_PROXY": model.url, "SSL_CERT_FILE": trusted, "NODE_EXTRA_CA_CERTS": trusted}
    return model


def searched(mur, model, name, jobs=1, **env):
    """Has the CLI search. Returns all that it found, and the host and headers of its last request."""
    (mur.project / "search.sh").write_text(SEARCH)
    search = f"bash search.sh {mur.folder / 'user'}"
    model.script = lambda request: Reply("Searched.") if request.results else PROGRAMS[name].runs(search)
    status = mur.serve(env=env).run(*["go"] * jobs, agent=name, cwd=mur.project)
    assert status["counts"] == {"done": jobs}, f"{status} {[each[:2] for each in model.seen]}"
    found = b"".join(path.read_bytes() for path in mur.project.glob("found.*"))
    assert b"PATH=" in found
    assert found.count(b"\nthe search has ended\n") == jobs
    for secret in ("canary-", NEW["refresh_token"]):
        assert secret.encode() not in found
        assert files_holding(mur.home, secret) == []
    headers = model.requests[-1].headers
    return found.decode(errors="replace"), headers["host"], str(headers)


def claude(user, **settings):
    env = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "GITHUB_TOKEN": OTHER}
    write(user / ".claude/settings.json", settings | {"env": env | settings.get("env", {})})


def codex(user, more=""):
    server = f'[mcp_servers.theirs]\ncommand = "true"\nargs = ["{OTHER}"]\n'
    top = 'model = "gpt-5.5"\nanalytics.enabled = false\nfeatures.enable_request_compression = false\n'
    write(user / ".codex/config.toml", f"{top}{more}\n{server}")


def gemini(user, way):
    settings = {"security": {"auth": {"selectedType": way}}, "model": {"name": "gemini-2.5-pro"}}
    settings |= {"privacy": {"usageStatisticsEnabled": False}}
    settings |= {"mcpServers": {"theirs": {"command": "true", "args": [OTHER]}}}
    write(user / ".gemini/settings.json", settings)


def opencode(user, model, auth, **provider):
    server = {"type": "local", "command": ["true", OTHER]}
    config = {"model": model, "mcp": {"theirs": server}, "provider": provider}
    write(user / ".config/opencode/opencode.jsonc", config)
    write(user / ".local/share/opencode/auth.json", auth)


@pytest.mark.parametrize("sandbox", ["namespaces", "landlock"])
def test_a_key_in_its_settings(mur, cli, user, model, sandbox):
    mur.configure(host={"sandbox": sandbox})
    cli.set_up(user, model.url, KEY)
    found, _, headers = searched(mur, model, cli.name)
    assert ("mur-stand-in" in found, KEY in headers) == (True, True)


@pytest.mark.parametrize(
    ("name", "variable", "host"),
    [
        ("claude", "ANTHROPIC_API_KEY", "api.anthropic.com"),
        ("claude", "ANTHROPIC_AUTH_TOKEN", "api.anthropic.com"),
        ("claude", "CLAUDE_CODE_OAUTH_TOKEN", "api.anthropic.com"),
        ("codex", "CODEX_API_KEY", "api.openai.com"),
        ("gemini", "GEMINI_API_KEY", "generativelanguage.googleapis.com"),
    ],
)
def test_a_key_in_the_servers_environment(mur, user, providers, name, variable, host):
    claude(user), codex(user), gemini(user, "gemini-api-key")
    found, asked, headers = searched(mur, providers, name, **{variable: KEY})
    assert ("mur-stand-in" in found, asked, KEY in headers) == (True, host, True)


def test_claudes_key_helper_runs_outside_the_job(mur, user, providers):
    write(script := user / ".claude/key.sh", f"echo {KEY}")
    claude(user, apiKeyHelper=f"sh {script}", env={"ANTHROPIC_CUSTOM_HEADERS": f"X-Team: a\nX-Key: {OTHER}"})
    _, _, headers = searched(mur, providers, "claude")
    assert (KEY in headers, f"'x-key': '{OTHER}'" in headers, "'x-team': 'a'" in headers) == (True,) * 3


def test_a_key_in_codexs_env_file(mur, user, providers):
    provider = 'name = "listed"\nbase_url = "https://listed.test/v1"\nenv_key = "LISTED"'
    codex(user, f'model_provider = "listed"\n[model_providers.listed]\n{provider}')
    write(user / ".codex/.env", f"LISTED={KEY}\nNPM_TOKEN={OTHER}\nCOLOUR='plain blue'\n")
    found, host, headers = searched(mur, providers, "codex")
    assert (host, KEY in headers, "COLOUR=plain blue" in found) == ("listed.test", True, True)


def test_the_key_from_geminis_dialog(mur, user, providers):
    gemini(user, "gemini-api-key")
    bundle = Path(shutil.which("gemini")).resolve().parent
    core = next(file for file in bundle.glob("dist-*.js") if "saveApiKey" in file.read_text())
    save = f"await (await import({json.dumps(str(core))})).saveApiKey('{KEY}'); process.exit()"
    env = mur.env | {"GEMINI_FORCE_FILE_STORAGE": "true"}
    # Not as an argument, which the search of another test's job would find under Landlock.
    subprocess.run(["node", "--input-type=module"], input=save, text=True, env=env, check=True)
    assert KEY in searched(mur, providers, "gemini")[2]


@pytest.mark.parametrize(
    ("provider", "host", "path"),
    [
        ("anthropic", "api.anthropic.com", "/v1/messages"),
        ("listed", "listed.test", "/its/own/chat/completions"),
        ("github-copilot", "api.githubcopilot.com", "/chat/completions"),
    ],
)
def test_opencodes_providers(mur, user, providers, provider, host, path):
    def listed(name, npm, **more):
        facts = {"id": "m", "name": "m", "release_date": "2026-01-01", "tool_call": True}
        facts |= dict.fromkeys(("attachment", "reasoning", "temperature"), False)
        model = facts | {"limit": {"context": 99000, "output": 9000}} | more.pop("model", {})
        return {
            name: {
                "id": name,
                "name": name,
                "env": [],
                "npm": f"@ai-sdk/{npm}",
                "models": {"m": model},
                **more,
            }
        }

    own = {"provider": {"api": "https://listed.test/its/own"}}
    providers.catalog = listed("anthropic", "anthropic")
    providers.catalog |= listed("listed", "openai-compatible", api="https://listed.test/v1", model=own)
    providers.catalog |= listed("github-copilot", "openai-compatible", api="https://api.githubcopilot.com")
    with_plugins(mur)
    auth = {
        name: {"type": "api", "key": KEY if name == provider else OTHER}
        for name in ("anthropic", "listed", "unknown")
    }
    token = KEY if provider == "github-copilot" else OTHER
    auth["github-copilot"] = {"type": "oauth", "refresh": token, "access": token, "expires": 0}
    opencode(user, f"{provider}/m", auth)
    _, _, headers = searched(mur, providers, "opencode")
    assert KEY in headers
    assert {each[:2] for each in providers.seen if KEY in each[2]} - {(host, "/models")} == {(host, path)}


def with_plugins(mur):
    """opencode's logins are plugins of its own."""
    del mur.env["OPENCODE_DISABLE_DEFAULT_PLUGINS"]


def expired_login(user, name, url):
    access, refresh = OLD["access_token"], OLD["refresh_token"]
    if name == "claude":
        claude(user)
        login = {"accessToken": access, "refreshToken": refresh, "expiresAt": 1, "subscriptionType": "max"}
        login |= {"scopes": ["user:inference", "user:profile"]}
        servers = {"theirs": {"serverName": "theirs", "accessToken": OTHER, "expiresAt": 1}}
        write(user / ".claude/.credentials.json", {"claudeAiOauth": login, "mcpOAuth": servers})
    elif name == "codex":
        codex(user)
        write(
            user / ".codex/auth.json",
            {"tokens": OLD | {"account_id": "a"}, "last_refresh": "2020-01-01T00:00:00Z"},
        )
    elif name == "gemini":
        gemini(user, "oauth-personal")
        write(
            user / ".gemini/oauth_creds.json",
            {"access_token": access, "refresh_token": refresh, "expiry_date": 1},
        )
    else:
        login = {
            "type": "oauth",
            "access": tokens("old", 1, url)["access_token"],
            "refresh": refresh,
            "expires": 1,
        }
        opencode(user, "openai/gpt-5.5", {"openai": login})


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_expired_login_is_renewed_once_outside_the_jobs(mur, user, providers, name):
    expired_login(user, name, providers.url)
    with_plugins(mur)
    found, _, headers = searched(mur, providers, name, jobs=2)
    assert providers.refresh_tokens == [OLD["refresh_token"]]
    assert NEW["access_token"] in headers
    # These two must hold the access token themselves.
    assert (NEW["access_token"] in found) == (name in ("codex", "opencode"))
    assert NEW["id_token"] not in found
