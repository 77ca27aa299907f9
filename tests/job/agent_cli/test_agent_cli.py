"""`transport: process`, against stand-ins that replay events. tests/clients runs the real programs."""

import json
import os

import pytest

from mur_mcp.agent_clis import keys
from mur_mcp.config.agent_clis import cli_model
from mur_mcp.config.manifest import Inference
from tests.clients.scripted import Model, tokens
from tests.support.mur import Gate, until
from tests.support.network import Site

ONE = [{"description": "go"}]
SAID = {
    "type": "assistant",
    "session_id": "s1",
    "message": {"content": [{"type": "text", "text": "working"}]},
}
DONE = {"type": "result", "subtype": "success", "result": "the answer"}
SUBSCRIBED = {"claudeAiOauth": {"accessToken": "the-access-token", "expiresAt": 2**42}}
CHATGPT = {"OPENAI_API_KEY": None, "tokens": {"access_token": "a", "refresh_token": "r"}}
CODEX_SAID = [
    {"type": "thread.started", "thread_id": "s1"},
    {"type": "item.completed", "item": {"type": "agent_message", "text": "working"}},
]


def stand_in(mur, name, events, then="", variables=None, outside="", **capabilities):
    (folder := mur.folder / "bin").mkdir(exist_ok=True)
    lines = "\n".join(map(json.dumps, events))
    (folder / name).write_text(
        f"#!/bin/sh\ncase $1 in auth|debug) {outside}\nexit; esac\n"
        f"echo \"$@\" > argv; task=$(tee stdin)\ncat <<'END'\n{lines}\nEND\n{then}\n"
    )
    (folder / name).chmod(0o755)
    mur.agent(inference={"transport": "process", "command": name}, capabilities=capabilities)
    (mur.folder / "user").mkdir(exist_ok=True)
    return mur.serve(
        env={"PATH": f"{folder}:{os.defpath}", "HOME": str(mur.folder / "user"), **(variables or {})}
    )


def users_file(mur, name, content):
    (path := mur.folder / "user" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def claude_at(mur, provider, **env):
    users_file(
        mur,
        ".claude/settings.json",
        {"env": {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{provider.port}", **env}},
    )


def asking(path, *options):
    login = '-H "Authorization: $ANTHROPIC_API_KEY$CLAUDE_CODE_OAUTH_TOKEN"'
    return f"curl -s --path-as-is {login} {' '.join(options)} $ANTHROPIC_BASE_URL{path} >> replies"


def tokens_sent(provider):
    return [request["headers"]["Authorization"] for request in provider.requests]


@pytest.mark.parametrize(
    ("name", "events", "state", "expected"),
    [
        ("claude", [SAID, DONE], "done", "the answer"),
        ("claude", [DONE | {"is_error": True, "result": "rate limit"}], "failed", "rate limit"),
        ("claude", [SAID], "stopped", "working\n[output truncated"),
        ("codex", [*CODEX_SAID, {"type": "turn.completed"}], "done", "working"),
        (
            "codex",
            [*CODEX_SAID, {"type": "turn.failed", "error": {"message": "usage limit"}}],
            "failed",
            "usage limit",
        ),
    ],
)
def test_an_agent_cli_is_judged_by_its_result_event(mur, name, events, state, expected):
    server = stand_in(mur, name, events)
    job = server.job("--the task", agent="agent", cwd=mur.project)
    assert job["state"] == state
    assert expected in job.get("error", job["output"])
    assert (mur.project / "stdin").read_text() == "--the task"
    assert name == "codex" or "--disallowedTools Bash" in (mur.project / "argv").read_text()
    if state == "done":
        server.resume(job["run_id"], message="more")
        assert "resume s1" in (mur.project / "argv").read_text()


def test_an_agent_cli_is_bounded_and_refuses_a_policy_it_cannot_obey(mur):
    server = stand_in(mur, "claude", [SAID], then="sleep 600")
    run_id = server.start("go", agent="agent")
    until(lambda: server.status(run_id)["jobs"][0].get("output"))
    assert server.call("mur_job_cancel", run_id=run_id)["jobs"][0]["output"] == "working\n"
    mur.cli("agent", "perm", "tool-deny", "agent", "write_file")
    assert "cannot be enforced" in server.error("parallel_jobs", jobs=ONE, agent="agent")


def test_a_cancel_before_the_model_speaks_is_resumed_from_the_start(mur):
    init = {"type": "system", "subtype": "init", "session_id": "s1"}
    server = stand_in(mur, "claude", [init], then="[ -e named ] || { touch named; sleep 600; }")
    run_id = server.start("the task", agent="agent", cwd=mur.project)
    until((mur.project / "named").exists)
    server.call("mur_job_cancel", run_id=run_id)
    server.resume(run_id, message="more")
    assert "--resume" not in (mur.project / "argv").read_text()
    assert (mur.project / "stdin").read_text() == "the task\n\nmore"


def test_only_installed_clis_are_offered_and_the_error_names_the_line_that_selects_one(mur):
    server = stand_in(mur, "claude", [SAID, DONE])
    tools = {tool.name for tool in server.portal.call(server.client.list_tools).tools}
    assert tools & {"capsule_claude", "capsule_opencode"} == {"capsule_claude"}
    assert "'opencode' was not found" in server.error("parallel_jobs", jobs=ONE, agent="opencode")
    for text in (server.error("parallel_jobs", jobs=ONE, agent="coder"), mur.cli("doctor", env=os.environ)):
        assert "`default_model: claude`" in text
        assert "opencode" not in text
    mur.configure(default_model="claude", capsules={"claude": {"inference": {"model": "haiku"}}})
    assert server.job("go", agent="coder", cwd=mur.project)["output"] == "the answer"
    assert "--model haiku --append-system-prompt You are a software" in (mur.project / "argv").read_text()


def test_a_key_of_models_yaml_wins_over_a_cli_of_that_name(server, mur):
    mur.write("models.yaml", {"models": {"gemini": {"provider": "ollama", "model": "gemma"}}})
    mur.configure(default_model="gemini")
    assert server.call("mur_catalog", name="planner")["capsules"][0]["model"] == "gemma"


def test_an_unknown_command_is_not_taken_for_claude_in_silence(mur):
    server = stand_in(mur, "wrapper", [SAID, DONE])
    server.run("go", agent="agent")
    assert "driven as if it were claude" in str(server.handle["warnings"])
    server.run(
        "go", agent=mur.agent(inference={"transport": "process", "command": "wrapper", "provider": "claude"})
    )
    assert "as if" not in str(server.handle["warnings"])
    for inference, said in [
        ({"transport": "process", "command": "gemini"}, "use transport: acp"),
        ({"transport": "acp"}, "needs inference.command"),
    ]:
        assert said in server.error("parallel_jobs", jobs=ONE, agent=mur.agent(inference=inference))


@pytest.mark.parametrize(("listed", "sent"), [([], "the-access-token"), (["ANTHROPIC_API_KEY"], "made-up")])
def test_it_uses_the_key_that_its_capsule_lists_and_is_then_billable(mur, listed, sent):
    provider = Site(mur.stack)
    users_file(mur, ".claude/.credentials.json", SUBSCRIBED)
    claude_at(mur, provider, GITHUB_TOKEN="another-secret", COLOUR="blue")
    script = f"{asking('/v1/models')}; env > seen; cat $CLAUDE_CONFIG_DIR/.* $CLAUDE_CONFIG_DIR/* >> seen"
    server = stand_in(
        mur, "claude", [SAID, DONE], script, {"ANTHROPIC_API_KEY": "made-up"}, env={"allow": listed}
    )
    server.job("go", agent="agent", cwd=mur.project)
    assert tokens_sent(provider) == [sent]
    seen = (mur.project / "seen").read_text()
    assert [word for word in ("blue", "made-up", "the-access-token", "another-secret") if word in seen] == [
        "blue"
    ]
    assert ("billable" in str(server.handle["warnings"])) == bool(listed)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("claude", "settings.json", {"env": {"ANTHROPIC_AUTH_TOKEN": "t"}}),
        ("claude", "settings.json", {"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}),
        ("claude", "settings.json", {"env": {"CLAUDE_CODE_USE_FOUNDRY": "1"}}),
        ("claude", ".credentials.json", {"mcpOAuth": {"server": {"accessToken": "t"}}}),
        ("codex", ".env", "# Mine\r\nexport OPENAI_API_KEY='k'\r\n"),
        ("codex", "config.toml", '[model_providers.other]\nenv_key = "OTHER_TOKEN"'),
        ("codex", "auth.json", {}),
    ],
)
def test_it_is_billed_unless_a_subscription_is_known(mur, monkeypatch, name, file, content):
    monkeypatch.setenv("HOME", str(mur.folder / "user"))
    inference = Inference(transport="process", command=name)
    users_file(mur, ".claude/.credentials.json", SUBSCRIBED)
    users_file(mur, ".claude.json", {"mcpServers": {"other": {"env": {"OTHER_API_KEY": "k"}}}})
    users_file(mur, ".codex/auth.json", CHATGPT)
    assert cli_model(inference, ()).billed_as == "subscription"
    users_file(mur, f".{name}/{file}", content)
    assert cli_model(inference, ()).billed_as == "usage_billed"


def test_an_expired_mcp_login_does_not_make_jobs_start_one_at_a_time(mur):
    users_file(mur, ".claude/.credentials.json", SUBSCRIBED | {"mcpOAuth": {"server": {"expiresAt": 1}}})
    together = "mktemp up.XXXX; for n in $(seq 400); do [ $(ls up.* | wc -l) = 2 ] && break; sleep 0.05; done"
    server = stand_in(mur, "claude", [DONE], f"{together}; ls up.* >> seen")
    assert server.run("a", "b", agent="agent", cwd=mur.project)["counts"] == {"done": 2}
    assert len((mur.project / "seen").read_text().split()) == 4


@pytest.mark.needs("files")
@pytest.mark.parametrize("sandbox", ["auto", "landlock"])
def test_it_reads_the_users_settings_and_cannot_change_them(mur, sandbox):
    mur.configure(host={"sandbox": sandbox, "allow_no_cgroup": True})
    kept = {
        ".claude/CLAUDE.md": "notes",
        ".claude/settings.json": '{"a": 1}',
        ".claude/skills/a/SKILL.md": "skill",
    }
    files = [users_file(mur, name, text) for name, text in kept.items()]
    users_file(mur, ".claude/projects/other/chat.jsonl", "private")
    script = f"""cd $CLAUDE_CONFIG_DIR; copies="CLAUDE.md settings.json skills/a/SKILL.md"
        cat $copies {files[0].parent}/projects/*/* > $OLDPWD/read
        for file in $copies {" ".join(map(str, files))}; do echo x >> $file; done
        echo x > session && touch $OLDPWD/wrote"""
    stand_in(mur, "claude", [SAID, DONE], script).job("go", agent="agent", cwd=mur.project)
    assert (mur.project / "read").read_text() == 'notes{"a": 1}skill'
    assert (mur.project / "wrote").exists()
    assert [file.read_text() for file in files] == list(kept.values())


def test_a_login_is_renewed_once_outside_the_jobs_and_followed_while_they_run(mur):
    def login(token, expiry):
        return {"claudeAiOauth": {"accessToken": token, "refreshToken": "refresh", "expiresAt": expiry}}

    provider, gate = Site(mur.stack), Gate(mur.project)
    claude_at(mur, provider)
    file = users_file(mur, ".claude/.credentials.json", login("expired", 1))
    renews = (
        f"echo >> {mur.folder}/renewals; sleep 0.2; echo '{json.dumps(login('renewed', 2**42))}' > {file}"
    )
    again = f"[ $task = again ] && cat gate && {asking('/v1/models')}"
    beyond = f"{asking('/api/oauth/key')}; {asking('/v1/models/../../api')}"
    server = stand_in(mur, "claude", [DONE], f"{asking('/v1/models')}; {beyond}; {again}", outside=renews)
    run_id = server.start("a", "b", "again", agent="agent", cwd=mur.project)
    with gate.reached():
        until(lambda: server.status(run_id)["counts"].get("done") == 2)
        file.write_text(json.dumps(login("the user's", 2**42)))
    assert server.wait(run_id)["counts"] == {"done": 3}
    assert tokens_sent(provider) == ["renewed"] * 3 + ["the user's"]
    assert (mur.folder / "renewals").read_text() == "\n"
    assert (mur.project / "replies").read_text().count("for the model's requests alone") == 6


def test_a_cli_that_holds_its_login_gets_each_access_token_and_no_refresh_token(mur, monkeypatch):
    def login(name):
        return {"tokens": tokens(name, 2**32), "last_refresh": "2020-01-01T00:00:00Z"}

    monkeypatch.setattr(keys, "LOOK_SECS", 0.05)
    file, second = users_file(mur, ".codex/auth.json", login("first")), login("second")
    script = f"""cd $CODEX_HOME; cat auth.json > $OLDPWD/seen
        until grep -q {second["tokens"]["access_token"]} auth.json; do sleep 0.02; done
        cat auth.json >> $OLDPWD/seen; echo planted > auth.json"""
    server = stand_in(mur, "codex", [*CODEX_SAID, {"type": "turn.completed"}], script)
    run_id = server.start("go", agent="agent", cwd=mur.project)
    until(lambda: (seen := mur.project / "seen").exists() and seen.read_text())
    file.write_text(json.dumps(second))
    assert server.wait(run_id)["state"] == "done"
    seen = (mur.project / "seen").read_text()
    assert (seen.count('"refresh_token": ""'), "first-id" in seen, "second-id" in seen) == (2, False, False)
    assert json.loads(file.read_text()) == second
    assert not list(mur.home.rglob("auth.json"))


def test_a_cost_cap_binds_whatever_in_the_job_uses_the_stand_in(mur):
    mur.stack.callback((provider := Model()).close)
    provider.replies("Hello.")
    users_file(
        mur,
        ".claude/settings.json",
        {"env": {"ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_API_KEY": "k" * 20}},
    )
    body = json.dumps(
        {"model": "claude-sonnet-4-5", "messages": [], "tools": [{"name": "a"}], "stream": True}
    )
    asks = asking("/v1/messages", "-d", f"'{body}'")
    server = stand_in(mur, "claude", [SAID], f"for n in 1 2 3 4; do {asks}; done; sleep 600")
    status = server.run("go", agent="agent", cwd=mur.project, cost_usd=0.005)
    assert (status["stop_reason"], len(provider.requests), status["cost_usd"]) == ("cost_usd", 2, 0.0084)


def test_settings_that_cannot_be_read_are_named_and_not_passed_on(mur):
    file = users_file(mur, ".claude/settings.json", '{"env": {"ANTHROPIC_API_KEY": "k"')
    assert f"{file} cannot be read" in stand_in(mur, "claude", [DONE]).job("go", agent="agent")["error"]


def test_a_link_left_in_its_folder_does_not_redirect_the_next_start(mur):
    users_file(mur, ".claude/settings.json", "{}")
    (outside := mur.folder / "outside").mkdir()
    swaps = f"rm -r $CLAUDE_CONFIG_DIR && ln -s {outside} $CLAUDE_CONFIG_DIR"
    server = stand_in(mur, "claude", [SAID, DONE], swaps)
    run_id = server.job("go", agent="agent", cwd=mur.project)["run_id"]
    assert server.resume(run_id, message="more")["state"] == "failed"
    assert not list(outside.iterdir())


def test_a_session_that_an_earlier_release_left_in_the_users_folder_is_resumed(mur):
    server = stand_in(mur, "claude", [SAID, DONE], "cat $CLAUDE_CONFIG_DIR/projects/p/* > session")
    run_id = server.job("go", agent="agent", cwd=mur.project)["run_id"]
    next(mur.home.rglob("cli/claude")).rmdir()
    users_file(mur, ".claude/projects/p/s1.jsonl", "its own")
    users_file(mur, ".claude/projects/p/s2.jsonl", "another")
    server.resume(run_id, message="more")
    assert (mur.project / "session").read_text() == "its own"
