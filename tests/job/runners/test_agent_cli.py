"""`transport: process`, against stand-ins that replay events. tests/clients runs the real programs."""

import json
import os

import pytest

from mur_mcp.config.agent_clis import cli_model
from mur_mcp.config.manifest import Inference
from tests.support.mur import Gate, until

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


def stand_in(mur, name, events, then="", variables=None, **capabilities):
    (folder := mur.folder / "bin").mkdir(exist_ok=True)
    lines = "\n".join(map(json.dumps, events))
    (folder / name).write_text(
        f"#!/bin/sh\necho \"$@\" > argv; cat > stdin\ncat <<'END'\n{lines}\nEND\n{then}\n"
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


@pytest.mark.parametrize(("listed", "seen"), [([], ""), (["ANTHROPIC_API_KEY"], "made-up")])
def test_it_gets_the_key_that_its_capsule_lists_and_is_then_billable(mur, listed, seen):
    shows, env = 'printf %s "$ANTHROPIC_API_KEY" > key', {"ANTHROPIC_API_KEY": "made-up"}
    users_file(mur, ".claude/.credentials.json", SUBSCRIBED)
    server = stand_in(mur, "claude", [SAID, DONE], shows, env, env={"allow": listed})
    server.job("go", agent="agent", cwd=mur.project)
    assert (mur.project / "key").read_text() == seen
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
    mur.configure(host={"sandbox": sandbox})
    kept = {".claude/CLAUDE.md": "notes", ".claude/settings.json": "{}", ".claude/skills/a/SKILL.md": "skill"}
    files = [users_file(mur, name, text) for name, text in kept.items()]
    users_file(mur, ".claude/projects/other/chat.jsonl", "private")
    script = f"""cd $CLAUDE_CONFIG_DIR; copies="CLAUDE.md settings.json skills/a/SKILL.md"
        cat $copies {files[0].parent}/projects/*/* > $OLDPWD/read
        for file in $copies {" ".join(map(str, files))}; do echo x >> $file; done
        echo x > session && touch $OLDPWD/wrote"""
    stand_in(mur, "claude", [SAID, DONE], script).job("go", agent="agent", cwd=mur.project)
    assert (mur.project / "read").read_text() == "notes{}skill"
    assert (mur.project / "wrote").exists()
    assert [file.read_text() for file in files] == list(kept.values())


def test_refreshed_tokens_pass_both_ways_and_nothing_else_comes_back(mur):
    def login(token, **more):
        return {"claudeAiOauth": {"accessToken": token, "scopes": ["a"]} | more}

    file, gate = users_file(mur, ".claude/.credentials.json", login("first")), Gate(mur.project)
    script = f"""copy=$CLAUDE_CONFIG_DIR/.credentials.json
        echo '{json.dumps(login("the job", scopes=["b"], helper="planted"))}' > $copy.new; mv $copy.new $copy
        until grep -q 'the user' $copy; do sleep 0.05; done
        read x < {gate.path.name}; echo '{json.dumps(login(""))}' > $copy"""
    server = stand_in(mur, "claude", [SAID, DONE], script)
    run_id = server.start("go", agent="agent", cwd=mur.project)
    until(lambda: "the job" in file.read_text())
    assert json.loads(file.read_text()) == login("the job")
    file.write_text(json.dumps(login("the user")))
    gate.open()
    assert server.wait(run_id)["state"] == "done"
    assert json.loads(file.read_text()) == login("the user")
    assert not list(mur.home.rglob(".credentials.json"))


def test_jobs_that_find_the_login_expired_refresh_it_once(mur):
    file = users_file(mur, ".claude/.credentials.json", {"login": {"refreshToken": "old", "expiresAt": 1}})
    fresh = {"login": {"refreshToken": "new", "expiresAt": 2**42}}
    script = f"""copy=$CLAUDE_CONFIG_DIR/.credentials.json
        if grep -q old $copy; then echo refresh >> refreshes
        sleep 0.2; echo '{json.dumps(fresh)}' > $copy; fi"""
    status = stand_in(mur, "claude", [DONE], script).run("a", "b", "c", agent="agent", cwd=mur.project)
    assert status["counts"] == {"done": 3}
    assert (mur.project / "refreshes").read_text() == "refresh\n"
    assert json.loads(file.read_text()) == fresh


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
