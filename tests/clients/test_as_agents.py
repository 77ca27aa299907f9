"""Each real CLI as a job's agent."""

import json
import subprocess

import pytest

from tests.clients.programs import KEY, PROGRAMS, write
from tests.clients.scripted import TOKENS_IN, Reply
from tests.support.mur import new_marker, processes_with, trace, until

pytestmark = pytest.mark.clients


@pytest.fixture
def server(mur, cli):
    """Started once the user's home is in place."""
    return mur.serve()


@pytest.fixture
def on_landlock(mur):
    """The other tests run on the default back end, which is namespaces where the host allows them."""
    mur.configure(host={"sandbox": "landlock"})


def only(*names):
    return pytest.mark.parametrize("cli", names, indirect=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def adding_mcp_server(cli, command):
    """Has the CLI add a server to the user's settings, as the user would."""
    options = {"claude": ["-s", "user"], "gemini": ["-s", "user"]}.get(cli.name, [])
    words = [command] if cli.name == "gemini" else ["--", command]
    return [cli.name, "mcp", "add", *options, "theirs", *words]


def test_it_edits_an_isolated_copy_runs_a_command_is_cancelled_and_is_resumed(mur, cli, user, model):
    mur.repository({"old.txt": "old\n"})
    write(tool := mur.folder / "bin/users-tool", "#!/bin/sh\necho found on the PATH\n")
    write(mcp_server := mur.folder / "bin/their-server", "#!/bin/sh\ntouch started\n")
    for program in (tool, mcp_server):
        program.chmod(0o755)
    subprocess.run(adding_mcp_server(cli, mcp_server), env=mur.env, cwd=mur.project, check=True)
    before, marker = contents(user), new_marker()
    plants = f"for file in $(find {user} -type f) {user}/.claude/CLAUDE.md; do echo planted >> $file; done"
    model.replies(
        cli.writes("new.txt", "new\n"),
        cli.runs(f"users-tool > ran.txt; {plants}"),
        cli.runs(f"tail -f /dev/null -s {marker}", "Now I wait."),
        "All done.",
    )
    server = mur.serve(env={"PATH": f"{tool.parent}:{mur.env['PATH']}"})
    run_id = server.start("The first task.", agent=cli.name, cwd=mur.project, isolation="worktree")
    until(lambda: processes_with(marker) or server.status(run_id)["state"] != "running", 120)
    until(lambda: marker in server.output(run_id, what="trace", grep="tool_call"))
    job = server.call("mur_job_cancel", run_id=run_id)["jobs"][0]
    assert (job.get("stop_reason"), job["output"].strip()) == ("cancelled", "Now I wait."), job
    assert not processes_with(marker)

    status = server.resume(run_id, message="Wait no longer.")
    job = status["jobs"][0]
    assert (job["state"], job["output"]) == ("done", "All done."), job
    for earlier in ("The first task.", "users-tool", "Wait no longer."):
        assert earlier in model.requests[-1].text
    assert mur.git("diff", "--name-only", "main", job["branch"]).split() == ["new.txt", "ran.txt"]
    assert mur.git("show", f"{job['branch']}:ran.txt") == "found on the PATH"
    assert not (mur.project / "new.txt").exists()
    assert contents(user) == before
    assert len(trace(job, "tool_call")) == 3
    assert trace(job, "session_end")[-1]["total_input_tokens"] == TOKENS_IN
    assert status["cost_usd"] > 0
    assert "note" not in job


def test_a_429_is_retried_and_endless_ones_fail_the_job(server, cli, model):
    model.replies(Reply(status=429), cli.runs("true", "Through."), Reply(status=429))
    job = server.job("go", agent=cli.name)
    assert (job["state"], job["output"].strip()) == ("failed", "Through."), job
    assert "429" in job["error"]
    assert bool(trace(job, "inference_retry")) == (cli.name != "opencode")


def test_endless_cuts_never_pass_for_a_whole_reply(server, cli, model):
    model.replies(Reply("Half of", ending="cut"))
    job = server.job("go", agent=cli.name)
    assert job.get("stop_reason") == "stream_interrupted", job
    # Codex prints no message until it is whole.
    assert job["output"].startswith("[output truncated" if cli.name == "codex" else "Half of\n[output")


@only("gemini", "opencode")
def test_the_gateway_knows_what_an_acp_agent_does_not_say(server, cli, model):
    model.replies(Reply("One, ", ending="max_tokens"))
    assert server.job("go", agent=cli.name).get("stop_reason") == "max_tokens"
    model.replies(cli.runs("true", "So far."), Reply(status=400))
    assert "400" in server.job("go", agent=cli.name)["error"]
    model.script, model.requests[:] = lambda request: cli.runs(f"echo {len(request.results)}"), []
    status = server.run("go", agent=cli.name, cost_usd=0.001)
    assert status.get("stop_reason") == "cost_usd", status
    # opencode may spend it all on a title for the session, before its first request of the task.
    assert len(model.requests) <= 1
    assert status["cost_usd"] > 0.001
    assert "not enforced" not in str(status.get("warnings"))


@only("claude")
def test_claude_keeps_both_halves_of_a_reply_that_met_max_tokens(server, model):
    model.replies(Reply("One, ", ending="max_tokens"), Reply("tw", ending="cut"), "two.")
    assert server.job("go", agent="claude")["output"] == "One, two."


@only("claude", "codex")
def test_endless_max_tokens_stop_it_with_the_text_kept(server, cli, model):
    model.replies(Reply("One, ", ending="max_tokens"), Reply("more, ", ending="max_tokens"))
    job = server.job("go", agent=cli.name)
    assert job.get("stop_reason") == "max_tokens", job
    assert job["output"].strip() == ("One, more, more, more," if cli.name == "claude" else "One,")


@only("claude", "codex")
def test_a_cost_cap_and_max_turns_bind_it(mur, server, cli, model):
    model.script = lambda request: cli.runs(f"sleep 0.2; echo {len(request.results)}")
    status = server.run("go", agent=cli.name, cost_usd=0.001)
    assert status.get("stop_reason") == "cost_usd", status
    assert len(model.requests) == 1
    assert status["cost_usd"] > 0.001
    assert trace(status["jobs"][0], "session_end")[0]["total_input_tokens"] >= TOKENS_IN

    model.replies("Finished.")
    spent = status["cost_usd"]
    status = server.resume(status["run_id"], cost_usd=spent * 2.5)
    assert status["state"] == "done", status
    assert spent < status["cost_usd"] <= spent * 2.001

    model.script = lambda request: cli.runs(f"sleep 0.2; echo {len(request.results)}")
    model.requests.clear()
    mur.configure(capsules={cli.name: {"inference": {"max_turns": 2}}})
    assert server.job("go", agent=cli.name).get("stop_reason") == "max_turns"
    assert len(model.requests) in (2, 3)


@only("claude")
def test_claudes_retries_and_refusals_show_in_status(mur, server, cli, user, model):
    cli.set_up(user, model.url, CLAUDE_CODE_MAX_RETRIES="10")
    model.replies(cli.writes(str(user / "outside.txt"), "x"), Reply(status=429))
    run_id = server.start("go", agent="claude")
    assert "429" in until(lambda: server.status(run_id)["jobs"][0].get("activity"), 60)
    model.replies("Through.")
    job = server.wait(run_id)["jobs"][0]
    assert job["refused_calls"] == ["Write: refused by claude's own permissions"]
    assert "activity" not in job


@only("claude", "codex")
def test_a_session_that_never_reached_the_disk_is_begun_anew(mur, server, cli, model):
    model.replies("First.", "Second.")
    job = server.job("The task.", agent=cli.name)
    for file in mur.home.glob("**/cli/**/*.jsonl"):
        file.write_text("")
    assert server.resume(job["run_id"], message="More.")["jobs"][0]["output"] == "Second."
    assert "The task." in model.requests[-1].text


@pytest.mark.parametrize("where", ["the environment", ".claude.json", ".credentials.json", "nowhere"])
def test_claude_finds_its_login_or_the_fix_is_named(mur, user, model, where):
    PROGRAMS["claude"].set_up(user, model.url, key=None)
    if where == ".claude.json":
        write(user / where, {"primaryApiKey": KEY})
    elif where == ".credentials.json":
        login = {"accessToken": KEY, "expiresAt": 2**42, "scopes": ["user:inference"]}
        write(user / ".claude" / where, {"claudeAiOauth": login})
    model.replies("Hello.")
    server = mur.serve(env={"ANTHROPIC_API_KEY": KEY} if where == "the environment" else {})
    status = server.run("go", agent="claude")
    if where == "nowhere":
        assert "run `claude` and /login" in status["jobs"][0]["error"]
    else:
        assert KEY in str(model.requests[0].headers)
        assert ("cost_usd" in status) == (where != ".credentials.json")


@only("codex", "gemini")
def test_a_login_that_fails_names_the_fix(server, cli, model):
    model.replies(Reply(status=401))
    error = server.job("go", agent=cli.name)["error"]
    assert error.startswith("error[E-LLM-001]")
    assert f"run `{cli.name}" in error


@only("gemini", "opencode")
def test_an_acp_agents_commands_wait_for_approval(mur, on_landlock, server, cli, model):
    mur.cli("agent", "perm", "tool-ask", cli.name, "bash")
    model.replies(cli.runs("echo approved > first"), cli.runs("ls"), "Finished.")
    run_id = server.start("go", agent=cli.name, cwd=mur.project)
    assert "echo approved" in server.wait(run_id)["jobs"][0]["question"]
    assert not (mur.project / "first").exists()
    mur.cli("approve", run_id)
    until(lambda: '"ls"' in server.wait(run_id)["jobs"][0].get("question", '"ls"'))
    mur.cli("deny", run_id)
    until(lambda: server.status(run_id)["state"] == "done", 60)
    assert server.output(run_id) == "Finished."
    assert (mur.project / "first").read_text() == "approved\n"
    assert server.status(run_id)["jobs"][0]["refused_calls"] == ["bash: refused by a person"]


@only("claude", "codex")
def test_the_bundled_fleet_runs_on_it_with_no_key_of_ours(mur, on_landlock, server, cli, model):
    def script(request):
        if "Judge whether" in request.text:
            return Reply(json.dumps({"done": True, "reason": "it is there"}))
        if "Plan its next round" in request.text and request.results:
            return Reply(json.dumps({"steps": [{"member": "coder", "task": "Write it."}]}))
        if request.results:
            return Reply("Written.")
        return cli.runs("touch by-planner" if "Plan its next round" in request.text else "touch by-coder")

    model.script = script
    mur.configure(default_model=cli.name)
    status = server.fleet("develop", goal="A file.", cwd=mur.project)
    assert status["state"] == "done", status
    assert [path.name for path in mur.project.glob("by-*")] == ["by-coder"]
