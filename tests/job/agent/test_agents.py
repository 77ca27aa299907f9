"""Agents: their tools, bounds, approvals, keys and resumption."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.model import BILLED, SILENCE, Http, Say, call
from tests.support.mur import Gate, files_holding, trace

ONE = [{"description": "go"}]


def profile(mur, tools=(), **more):
    entitlements = {"tools": list(tools), "processes": {"spawn": {"mode": "any"}}}
    mur.write(
        "agents/pro/profile.yaml", {"name": "pro", "model_ref": "main", "entitlements": entitlements, **more}
    )
    mur.configure(parallel_jobs={"targets": ["pro"]})
    return "pro"


def test_an_agent_reads_writes_edits_and_runs(server, mur, model):
    mur.write("capsules/agent/prompt.md", "Be exact.")
    mur.write("capsules/agent/style/skill.md", "Use tabs.")
    skill = {"name": "style", "runtime": "skill", "source": "style"}
    model.script(
        call("write_file", path="d/f", content="one"),
        call("edit_file", path="d/f", old_string="one", new_string="two"),
        call("bash", command="cat d/f; seq 20000; exit 4"),
        lambda asked: call(
            "read_file", path=re.search(r"the full log is (\S+)", asked.last)[1], offset=50_000
        ),
        "all done",
    )
    job = server.job(
        "go",
        agent=mur.agent(inference={"system_prompt_file": "prompt.md"}, artifacts=[skill]),
        cwd=mur.project,
    )
    assert (job["state"], job["output"], (mur.project / "d/f").read_text()) == ("done", "all done", "two")
    first, *_, after_bash, after_read = model.requests
    assert first.tools == ["read_file", "write_file", "edit_file", "request_input", "bash", "stop_background"]
    assert "Be exact." in first.messages[0]["content"]
    assert "Use tabs." in first.messages[0]["content"]
    assert "Exit code: 4" in after_bash.last
    assert len(after_bash.last) < 17_000
    assert "\n11000\n" in after_read.last
    assert [event["decision"] for event in trace(job, "inference")] == ["tool_call"] * 4 + ["end_turn"]


@pytest.mark.needs("files")
@pytest.mark.parametrize(
    ("tool", "path", "sandbox"),
    [
        # Under namespaces these two, being in /tmp, are written to the job's own layer.
        ("write_file", "../outside", "landlock"),
        ("write_file", "out/new", "landlock"),
        ("write_file", "home/new", "auto"),
        ("read_file", "home/models.yaml", "auto"),
        ("read_file", "/proc/self/environ", "auto"),
    ],
)
def test_file_tools_are_confined_and_a_refused_tool_is_withdrawn(mur, model, tool, path, sandbox):
    mur.configure(host={"sandbox": sandbox, "allow_no_cgroup": True})
    server = mur.serve()
    (mur.project / "out").symlink_to(mur.folder)
    (mur.project / "home").symlink_to(mur.home)
    model.script(call(tool, path=path, content="x"), call(tool, path=path, content="x"), "gave up")
    server.job("go", agent=mur.agent(), cwd=mur.project)
    assert model.requests[1].last.startswith("not authorized:")
    assert "was withdrawn" in model.requests[2].last
    assert model.requests[2].tools == model.requests[0].tools
    assert model.requests[2].text.count("not authorized:") == 1
    assert not (mur.folder / "outside").exists()
    assert not (mur.folder / "new").exists()
    assert not (mur.home / "new").exists()


@pytest.mark.needs("cgroup")
def test_a_long_command_moves_to_the_background_and_reports_its_limit(server, mur, model):
    gate = Gate(mur.project)
    hog = f"{gate.command}; {shlex.quote(sys.executable)} -c 'bytearray(b\"x\") * (200 << 20)'"
    model.script(call("bash", command=hog), lambda _: gate.open() or "waiting", "noted")
    grants = {"shell": {"allow": ["bash"]}, "resources": {"cgroup_memory_bytes": "64MiB"}}
    job = server.job(
        "go", agent=mur.agent(lifecycle={"shell_grace_secs": 0.1}, capabilities=grants), cwd=mur.project
    )
    assert job["output"] == "noted"
    assert "work_id: wrk_" in model.requests[1].last
    assert "exit_code: 137" in model.requests[2].last
    assert "\nresource_limit: cgroup_memory_bytes — " in model.requests[2].last


def test_a_full_context_is_compacted(server, mur, model):
    too_long = Http(400, {"error": "prompt is too long"})
    model.script(call("bash", command="seq 2000"), too_long, "my notes", "finished")
    job = server.job("the task", agent=mur.agent())
    assert job["output"] == "finished"
    assert trace(job, "compaction")
    assert len(model.requests[-1].messages) == 2
    assert "my notes" in model.requests[-1].last
    assert "the task" in model.requests[-1].last
    model.script(Say(calls=[("bash", {"command": "seq 2000"})], tokens=(995, 1)), "early notes", "finished")
    server.job("the task", agent=mur.agent(context={"max_tokens": 1000}))
    assert "early notes" in model.requests[-1].last


def test_the_same_call_again_is_stuck_but_new_calls_and_writes_are_not(server, mur, model):
    model.script(call("bash", command="true"))
    job = server.job("go", agent=mur.agent(limits={"stuck": "0.3s"}))
    assert re.fullmatch(
        r"⚠ stopped at stuck \(\d+ iterations\) — .* mur-mcp limits agent --stuck 0.6s", job["settlement"]
    )
    model.script(
        *[call("bash", command="sleep 0.2; echo >> f")] * 4, call("bash", command="sleep 0.6"), "done"
    )
    assert server.job("go", agent="agent")["state"] == "done"


def test_a_cost_cap_stops_model_calls_and_spend_carries_over(server, mur, model):
    model.install(mur, **BILLED)
    mur.configure(limits={"cost_usd": 1})
    model.script(lambda asked: call("bash", command=f"echo {len(asked.messages)} >> ran"))
    status = server.run("go", agent=mur.agent(), cost_usd=0.2, cwd=mur.project)
    assert (status["stop_reason"], status["cost_usd"], len(model.requests)) == ("cost_usd", 0.22, 2)
    assert server.resume(status["run_id"])["cost_usd"] == 0.22
    assert server.error("mur_job_resume", run_id=status["run_id"], cost_usd=2).startswith("not authorized:")
    assert server.resume(status["run_id"], cost_usd=0.3)["cost_usd"] == 0.33
    assert (mur.project / "ran").read_text().split() == ["2", "4", "6"]
    each = server.run("a", "b", agent=mur.agent(limits={"cost_usd": 0.1}))
    assert [job["cost_usd"] for job in each["jobs"]] == [0.11, 0.11]


@pytest.mark.parametrize(
    ("fields", "rate", "cost"),
    [
        ({"input_cost_per_1k": 1, "output_cost_per_1k": 2}, "$1/1k tokens in, $2/1k out", 0.12),
        ({"model": "gpt-4o"}, "$0.0025/1k tokens in, $0.01/1k out", 0.00035),
        ({}, "an assumed $0.05/1k", 0.0055),
    ],
)
def test_a_billable_run_without_a_cap_is_told_its_rate(server, mur, model, fields, rate, cost):
    model.install(mur, provider="openai", **fields)
    model.script("ok")
    assert server.run("go", agent=mur.agent(capabilities={}))["cost_usd"] == cost
    (notice,) = server.handle["warnings"]
    assert notice.startswith("⚠ billable, no cost cap")
    assert rate in notice
    assert "30m" in notice
    assert "--cost-usd" in notice


def test_a_local_model_costs_nothing_and_max_turns_binds_where_declared(server, mur, model):
    model.install(mur, model="gpt-oss-20b")
    model.script(lambda asked: call("read_file", path=str(len(asked.messages))))
    status = server.run("go", agent=mur.agent(inference={"max_turns": 12}), cost_usd=0.000001)
    assert status["settlement"].startswith("⚠ stopped at max_turns (12 iterations)")
    assert "cost_usd" not in status


def test_only_a_person_approves(server, mur, model):
    model.script(call("write_file", path="a", content=""), call("bash", command="touch b"), "done")
    run_id = server.start("go", agent=profile(mur), cwd=mur.project)
    status = server.wait(run_id)
    assert status["state"] == "blocked"
    assert "write_file" in status["jobs"][0]["question"]
    assert server.error("mur_job_resume", run_id=run_id, message="approve").startswith("not authorized:")
    assert not (mur.project / "a").exists()
    mur.cli("approve", run_id)
    assert "touch b" in server.wait(run_id)["jobs"][0]["question"]
    mur.cli("deny", run_id, "--reason", "not now")
    assert server.wait(run_id)["state"] == "done"
    assert [path.name for path in mur.project.iterdir()] == ["a"]
    assert "not now" in model.requests[-1].last
    assert "nothing in run" in mur.cli("approve", run_id, code=2)


def test_policy_patterns_yes_and_unlisted_profiles(server, mur, model):
    rules = [
        {"pattern": "*", "policy": "allow"},
        {"pattern": "ba*", "policy": "deny"},
        {"pattern": "edit_file", "policy": "ask"},
    ]
    model.script(
        Say(calls=[("write_file", {"path": "a", "content": "x"}), ("bash", {"command": "rm a"})]),
        call("edit_file", path="a", old_string="x", new_string="y"),
        "done",
    )
    agent = profile(mur, rules)
    mur.configure(parallel_jobs={})
    assert server.error("parallel_jobs", jobs=ONE, agent=agent).startswith("not authorized:")
    mur.configure(parallel_jobs={"targets": [agent], "allow_yes": True})
    assert server.job("go", agent=agent, yes=True, cwd=mur.project)["state"] == "done"
    assert (mur.project / "a").read_text() == "y"
    assert "bash" not in model.requests[0].tools


def test_a_question_frees_its_slot_and_the_caller_answers(mur, model):
    mur.configure(runs={"max_concurrent_jobs": 1})
    server = mur.serve()
    model.script(call("request_input", prompt="Which?"), lambda asked: f"you said {asked.last}")
    status = server.run("go", agent=mur.agent(limits={"stuck": "0.1s"}))
    assert (status["state"], status["jobs"][0]["question"]) == ("blocked", "Which?")
    assert server.job("sleep 0.2")["state"] == "done"
    assert server.resume(status["run_id"], message="blue")["jobs"][0]["output"] == "you said blue"
    assert server.resume(status["run_id"], message="now red")["jobs"][0]["output"] == "you said now red"


def test_an_agent_whose_server_was_killed_goes_on_without_repeating_calls(server_process, mur, model):
    model.script(call("bash", command="echo once >> ran"), [SILENCE], "finished")
    run_id = server_process.start("go", agent=mur.agent(), cwd=mur.project)
    assert model.silent.wait(30)
    server_process.kill()
    other = mur.serve()
    assert other.resume(run_id)["jobs"][0]["output"] == "finished"
    assert (mur.project / "ran").read_text() == "once\n"
    assert model.requests[-1].answered


@pytest.mark.parametrize("kind", ["env", "file", "cmd"])
def test_keys_reach_the_model_and_nothing_else(mur, model, kind):
    key, file = "sk-made-up-for-this-test", mur.folder / "keys/key"
    file.parent.mkdir()
    file.write_text(f"{key}\n")
    model.install(mur, secret={"env": "env:MY_KEY", "file": f"file:{file}", "cmd": f"cmd:cat {file}"}[kind])
    reads = [("read_file", {"path": str(file)})] * (kind == "file")
    model.script(Say(calls=[("bash", {"command": "env"}), *reads]), Http(401, f"bad key {key}"))
    server = mur.serve(env={"MY_KEY": key} if kind == "env" else {})
    job = server.job(
        "go", agent=mur.agent(capabilities={"shell": {"allow": ["bash"]}, "env": {"allow": ["MY_KEY"]}})
    )
    assert model.requests[0].headers["Authorization"] == f"Bearer {key}"
    assert "bad key [key]" in job["error"]
    assert files_holding(mur.home / "mcp", key) == []


def test_a_model_is_named_in_either_generation_or_by_a_key_alone(mur, model):
    model.script("ok")
    server = mur.serve(
        env={"K": "k", "ANTHROPIC_API_KEY": "a", "ANTHROPIC_BASE_URL": model.url.removesuffix("/v1")}
    )
    mur.configure(default_model=None)
    old = {
        "model": "m1",
        "driver": {"artifact": "murmur-driver-openai"},
        "endpoint": model.url,
        "api_key": "${K}",
    }
    driver = {
        "name": "murmur-driver-anthropic",
        "runtime": "driver",
        "gateway": {"endpoint": model.url, "keyless": True},
    }
    mur.agent("old", inference=old)
    mur.agent("new", inference={"model": "m2", "driver": {"artifact": driver["name"]}}, artifacts=[driver])
    assert [server.job("go", agent=name)["state"] for name in ("old", "new", "coder")] == ["done"] * 3
    assert [(asked.api, asked.body["model"][:6]) for asked in model.requests] == [
        ("chat", "m1"),
        ("messages", "m2"),
        ("messages", "claude"),
    ]
    for inference, expected in [
        (old | {"api_key": "${UNSET}"}, "E-LLM-001"),
        (old | {"driver": {"artifact": "mine"}}, "is not among `artifacts`"),
        ({"model_ref": "mian"}, "'main'"),
    ]:
        assert expected in server.error("parallel_jobs", jobs=ONE, agent=mur.agent(inference=inference))
    elsewhere = mur.agent(inference=old, capabilities={"network": {"allow": ["example.invalid"]}})
    assert server.error("parallel_jobs", jobs=ONE, agent=elsewhere).startswith("not authorized:")


def test_bundled_agents_show_the_lines_to_add_and_those_lines_load(server, mur):
    for name in ("coder", "reviewer", "planner"):
        text = server.error("parallel_jobs", jobs=ONE, agent=name)
    for file, lines in re.findall(r"To (\S+):\n((?:(?!To ).*\n?)+)", text):
        with Path(file).open("a") as opened:
            opened.write(lines)
    assert server.call("mur_catalog", name="planner")["capsules"][0]["model"] == "qwen3-coder"


@pytest.mark.needs("files")
def test_the_reviewer_cannot_write(server, mur, model):
    model.script(call("bash", command="touch f"), "done")
    server.job("go", agent="reviewer", cwd=mur.project)
    assert "write_file" not in model.requests[0].tools
    assert re.search("Permission denied|Read-only file system", model.requests[1].last)
    assert not (mur.project / "f").exists()


@pytest.mark.needs("cgroup")
def test_a_sub_capsule_shares_its_parents_cgroup_limits_and_budget(server, mur, model):
    model.install(mur, **BILLED)
    mur.shell("child", resources={"max_open_files": 4096})
    mur.agent("thinker", limits={"cost_usd": 100})
    look = "cat /proc/self/cgroup; ulimit -Hn"
    spawn = [("spawn_capsule", {"capsule": "child", "task": look}), ("bash", {"command": look})]
    model.script(
        Say(calls=spawn), call("spawn_capsule", capsule="thinker", task="think"), call("read_file", path="x")
    )
    grants = {
        "shell": {"allow": ["bash"]},
        "spawn": {"allow": ["child", "thinker"]},
        "resources": {"max_open_files": 77},
    }
    status = server.run("go", agent=mur.agent(capabilities=grants), cost_usd=0.3)
    child, own = (
        re.search(r"```\n(.*?)```", message["content"], re.DOTALL)[1]
        for message in model.requests[1].messages[-2:]
    )
    assert child == own
    assert "/job-" in own
    assert own.endswith("\n77\n")
    assert (status["stop_reason"], status["cost_usd"]) == ("cost_usd", 0.33)
