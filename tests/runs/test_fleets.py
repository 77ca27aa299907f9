"""Fleets: plans, rounds, verdicts and one budget."""

import json
import re
import shlex
import sys
import threading

import pytest

from tests.support.model import BILLED, SILENCE, Say, call
from tests.support.mur import trace, until


def plan(*steps):
    keys = ("id", "member", "task", "depends_on")
    return json.dumps({"steps": [dict(zip(keys, step, strict=False)) for step in steps]})


def team(mur, members=("a", "b"), **spec):
    for name in (*members, "boss"):
        mur.agent(name)
    return mur.fleet(members=list(members), **spec)


def run_remedy(mur, card):
    return mur.cli(*shlex.split(re.sub("[<>]", "", card.partition("raise it: mur-mcp ")[2])))


def test_a_fleet_fixes_a_failing_test_over_two_rounds_in_a_worktree(server, mur, model):
    mur.repository(
        {
            "calc.py": "def add(a, b): return a - b\n",
            "check.py": "from calc import add\nassert add(2, 3) == 5, f'got {add(2, 3)}'\n",
        }
    )
    done_when = f"command:{shlex.quote(sys.executable)} -B check.py"
    mur.configure(fleets={"develop": {"loop": {"done_when": done_when}}})

    def answer(asked):
        if "Plan its next round" in asked.task:
            return plan(("fix", "coder", "Fix add"), ("look", "reviewer", "Review it", ["fix"]))
        if asked.task.startswith("Review"):
            return "reviewed: " + ("saw the fix" if "I changed it" in asked.task else "saw nothing")
        sign = "+" if "got 6" in asked.task else "*"
        return (
            "I changed it"
            if asked.answered
            else call("write_file", path="calc.py", content=f"def add(a, b): return a {sign} b\n")
        )

    model.script(answer)
    status = server.fleet(
        "develop", goal="Make check.py pass", loop=True, cwd=mur.project, isolation="worktree"
    )
    assert (status["state"], status["round"], status["counts"]) == ("done", 2, {"done": 6})
    assert "saw the fix" in status["result"]
    assert "1 file changed" in status["diffstat"]
    assert mur.git("show", f"{status['branch']}:calc.py").endswith("a + b")
    assert mur.git("status", "--short") == ""
    assert "+def add(a, b): return a + b" in server.output(status["run_id"], what="diff")
    kinds = re.findall(r"(?m)^\S+Z (\S+)", server.output(status["run_id"], what="channel"))
    assert kinds == ["result", "delegation", "result", "delegation", "result", "check"] * 2 + ["settlement"]


def test_independent_steps_run_together_and_a_goal_means_one_round(server, mur, model):
    together = threading.Barrier(2, timeout=20)
    model.script(plan(("1", "a", "x"), ("2", "b", "y")), lambda _: str(together.wait()))
    status = server.fleet(team(mur, router="boss"), goal="both")
    assert (status["state"], status["round"], len(model.requests)) == ("done", 1, 3)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ("I am done", "no valid JSON"),
        (plan(("1", "z", "x")), "unknown member"),
        (plan(("1", "a", "x", ["1"])), "cycle"),
        (plan(("1", "a", "x"), ("1", "b", "x")), "duplicate"),
    ],
)
def test_a_bad_plan_goes_back_once_and_then_everyone_gets_the_goal(server, mur, model, bad, reason):
    model.script(bad, bad, "worked")
    status = server.fleet(team(mur, router="boss"), goal="the goal")
    assert reason in model.requests[1].task
    assert [asked.task[:8] for asked in model.requests[2:]] == ["the goal"] * 2
    assert status["state"] == "done"
    assert "no usable plan" in " ".join(status["warnings"])


def test_only_an_explicit_verdict_or_a_marker_on_its_own_line_ends_a_loop(server, mur, model):
    model.script("work", "It is done!", "work", '{"done": false}', "work", '```json\n{"done": true}\n```')
    assert server.fleet(team(mur, ["a"], router="boss", goal="g"))["round"] == 3
    model.script("not FINISHED yet", call("post_message", text="FINISHED"), "posted")
    status = server.fleet(team(mur, ["a"], goal="g", loop={"done_when": "marker:FINISHED"}))
    assert status["round"] == 2
    assert "message a: FINISHED" in server.output(status["run_id"], what="channel")
    assert (
        server.fleet(team(mur, ["a"], router="boss", goal="g", loop={"done_when": "queue-empty"}))["round"]
        == 1
    )


def test_members_may_be_commands_and_components(server, mur):
    status = server.fleet(mur.fleet(members=["shell", "wordcount"]), goal="echo one two")
    assert [job["output"][:12] for job in status["jobs"]] == ["one two\n", '{"lines": 1,']


@pytest.mark.parametrize(
    ("key", "value", "raised", "step"),
    [
        ("deadline", "1s", 2, [SILENCE]),
        ("stuck", "0.5s", 1, "talk"),
        ("cost_usd", 0.3, 0.6, call("bash", command="echo >> f")),
    ],
)
def test_each_bound_stops_a_fleet_and_its_remedy_changes_that_bound(
    server, mur, model, key, value, raised, step
):
    model.install(mur, **BILLED)
    model.script(step)
    fleet = team(mur, goal="g", limits={key: value}, loop={"done_when": "marker:NEVER"})
    mur.agent("a", limits={"deadline": "0.01s", "cost_usd": 0.001})
    status = server.fleet(fleet)
    assert (status["state"], status["stop_reason"]) == ("stopped", key)
    assert status["settlement"].startswith(f"⚠ stopped at {key} (")
    if key == "cost_usd":
        assert 3 <= len(model.requests) <= 4, "two members may each have a call under way at the cap"
    run_remedy(mur, status["settlement"])
    assert mur.cli("limits", fleet, "--json")[key] == {"value": raised, "source": "fleet"}


def test_a_member_gets_what_is_left_of_the_deadline(server, mur, model):
    model.script(plan(("1", "shell", "sleep 1"), ("2", "offline", "true", ["1"])))
    status = server.fleet(
        mur.fleet(members=["shell", "offline"], router=mur.agent("boss")), goal="g", deadline="12m"
    )
    assert 700 < trace(status["jobs"][2], "session_start")[0]["deadline_secs"] < 719


def test_a_members_truncation_reaches_the_router_and_the_caller(server, mur, model):
    cut = Say("half").events("chat")[:2]
    model.script(cut, '{"done": true}', cut)
    looped = server.fleet(team(mur, ["a"], router="boss", goal="g"))
    assert "stream interrupted" in model.requests[1].task
    assert "stream interrupted" in " ".join(looped["warnings"])
    once = server.fleet("team", goal="g")
    assert (once["state"], once["stop_reason"]) == (
        "stopped",
        "stream_interrupted",
    )
    assert "output truncated" in once["result"]


@pytest.mark.parametrize("ending", ["stop", "kill"])
@pytest.mark.large
def test_a_fleet_resumes_from_its_last_finished_step(server_process, mur, model, ending):
    model.script(plan(("1", "a", "first"), ("2", "b", "second", ["1"])), "one", [SILENCE], "two")
    run_id = server_process.call("fleet_run", fleet=team(mur, router="boss"), goal="g")["run_id"]
    assert model.silent.wait(30)
    server_process.status(run_id)  # the server records all that it has done before it answers
    running = mur.cli("fleet", "status", "team", "--json")
    assert (running["round"], running["jobs"][0]["agent"], running["jobs"][0]["state"]) == (1, "b", "running")
    if ending == "stop":
        assert mur.cli("fleet", "stop", "team", "--json")["stop_reason"] == "cancelled"
    else:
        server_process.kill()
    status = mur.serve().resume(run_id)
    assert (status["state"], status["counts"], len(model.requests)) == ("done", {"done": 3}, 4)


def test_needs_are_checked_at_dispatch_and_the_remedy_works(server, mur, model):
    model.script("ok")
    fleet = mur.fleet(members=["reviewer"], needs=["write_file"])
    refusal = server.error("fleet_run", fleet=fleet, goal="g")
    assert (
        refusal
        == "cannot start: reviewer has no write_file — mur-mcp agent perm tool-allow reviewer write_file"
    )
    assert not model.requests
    mur.cli(*refusal.partition("— mur-mcp ")[2].split())
    assert server.fleet(fleet, goal="g")["state"] == "done"
    assert "write_file" in model.requests[0].tools
    mur.configure(fleet_run={"fleets": ["develop"]})
    assert server.error("fleet_run", fleet=fleet, goal="g").startswith("not authorized:")


def test_an_agent_runs_a_fleet_on_its_own_budget_but_not_in_a_cycle(mur, model):
    model.install(mur, **BILLED)
    mur.configure(fleet_run={"agents": ["a", "lead"]}, runs={"max_concurrent_jobs": 1})
    server, fleet = mur.serve(), team(mur, ["a"], limits={"cost_usd": 50})
    model.script(
        lambda asked: (
            f"heard: {asked.last}" if asked.answered else call("fleet_run", fleet=fleet, goal="inner")
        )
    )
    status = server.run("outer", agent=mur.agent("lead"))
    assert "would form a cycle" in status["jobs"][0]["output"]
    assert status["cost_usd"] == 0.44
    assert server.run("outer", agent="lead", cost_usd=0.2)["cost_usd"] == 0.22
    assert "fleet_run" not in server.call("mur_catalog", name="boss")["capsules"][0]["tools"]


def test_the_command_line_runs_a_fleet_and_names_stale_flags(mur):
    fleet = mur.fleet(
        members=["shell"], goal="echo >> f", loop={"done_when": "command:test $(wc -l < f) = 3"}
    )
    text = mur.cli(
        "fleet", "run", fleet, "--loop", "--run-id", "mine", "--deadline", "1m", "--max-iterations", "1"
    )
    assert "run mine — state: done" in text
    assert "done in 3 rounds" in text
    assert text.count("stale: --max-iterations: 1 in the command line — IGNORED — ") == 1
    assert "did not pass" in mur.cli("fleet", "run", fleet, "touch f", code=1)


@pytest.mark.needs("files")
def test_a_link_that_one_member_plants_grants_the_next_nothing(server, mur, model):
    # Under namespaces .git holds a mount, and cannot be swapped at all.
    mur.configure(host={"sandbox": "landlock", "allow_no_cgroup": True})
    (outside := mur.folder / "outside").mkdir()
    model.script(
        plan(("1", "shell", f"rm -r .git; ln -s {outside} .git"), ("2", "offline", "touch .git/x", ["1"]))
    )
    fleet = mur.fleet(members=["shell", "offline"], router=mur.agent("boss"))
    status = server.fleet(fleet, goal="g", cwd=mur.repository({"f": ""}), isolation="worktree")
    assert status["counts"] == {"done": 2, "failed": 1}
    assert not list(outside.iterdir())


def test_fleets_nest_at_most_three_deep(server, mur, model):
    names = [mur.agent(f"n{depth}") for depth in range(5)]
    mur.configure(fleet_run={"agents": names})
    for depth, name in enumerate(names):
        mur.fleet(f"f{depth}", members=[name])

    def deeper(asked):
        depth = int(asked.task[0]) + 1
        return asked.last if asked.answered else call("fleet_run", fleet=f"f{depth}", goal=str(depth))

    model.script(deeper)
    assert "at most 3 deep" in server.job("0", agent="n0")["output"]
    assert len(server.call("mur_job_status")["runs"]) == 4


def test_a_message_to_a_fleet_cancelled_in_its_check_reaches_an_agent(server, mur, model):
    model.script("worked")
    fleet = team(mur, ["a"], goal="g", loop={"done_when": "command:echo checking; test -e go || sleep 600"})
    run_id = server.call("fleet_run", fleet=fleet, cwd=str(mur.project))["run_id"]
    check = until(lambda: server.status(run_id).get("check"))
    assert server.output(run_id, job=check, offset=0, wait_seconds=45) == "checking\n"
    server.call("mur_job_cancel", run_id=run_id)
    (mur.project / "go").touch()
    status = server.resume(run_id, message="also mend the docs")
    assert (status["state"], status["round"], status["check"]) == ("done", 2, -2)
    assert "also mend the docs" in model.requests[-1].task


def test_a_message_waits_for_an_agent_when_only_a_command_was_left(server, mur, model):
    steps = plan(("1", "a", "write"), ("2", "shell", "echo up; test -e go || sleep 600", ["1"]))
    model.script(lambda asked: steps if "Plan its next round" in asked.task else "worked")
    fleet = mur.fleet(members=[mur.agent("a"), "shell"], router=mur.agent("boss"))
    run_id = server.call("fleet_run", fleet=fleet, goal="g", cwd=str(mur.project))["run_id"]
    until(lambda: server.output(run_id, what="channel", grep="to shell"))
    server.call("mur_job_cancel", run_id=run_id)
    (mur.project / "go").touch()
    assert server.resume(run_id, message="in French")["state"] == "done"
    assert re.match("(?s)write.*in French", model.requests[-1].task)


def test_a_single_round_is_judged_too(server, mur, model):
    fleet = mur.fleet(members=["shell"], loop={"done_when": "marker:FINISHED"})
    assert "nobody wrote the marker" in server.fleet(fleet, goal="true")["settlement"]
    assert server.fleet(fleet, goal="echo FINISHED")["state"] == "done"
    model.script("work", '{"done": false}')
    judged = team(mur, ["a"], router="boss", loop={"done_when": "the docs are clear"})
    assert server.fleet(judged, goal="g")["state"] == "failed"


def test_a_deadline_extends_a_running_fleet(server, mur):
    fleet = mur.fleet(members=["shell"])
    run_id = server.call("fleet_run", fleet=fleet, goal="sleep 1.6", deadline="1.5s")["run_id"]
    server.call("mur_job_resume", run_id=run_id, deadline="1m")
    assert server.wait(run_id)["state"] == "done"
