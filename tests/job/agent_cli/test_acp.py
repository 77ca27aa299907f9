"""`transport: acp`, against a stand-in agent. tests/clients runs the real ones."""

import json
import sys

import pytest

from tests.support.mur import REPOSITORY, trace, until


def agent(mur, *args, inference=None, policy=None, **capabilities):
    program = [str(REPOSITORY / "tests/support/acp_agent.py"), *args]
    rules = [{"pattern": tool, "policy": word} for tool, word in (policy or {}).items()]
    return mur.agent(
        inference={"transport": "acp", "command": sys.executable, "args": program, **(inference or {})},
        capabilities={"shell": {"allow": ["bash"]}, "network": {"allow": ["*"]}, **capabilities},
        entitlements={"tools": rules},
    )


def steps(*pairs):
    return json.dumps(pairs)


def received(mur):
    return [json.loads(line).get("method") for line in (mur.project / "received").read_text().splitlines()]


def test_its_last_message_is_the_result_and_the_ending_is_its_own_word(server, mur):
    usage = {"inputTokens": 70, "outputTokens": 30, "totalTokens": 100}
    task = steps(
        ("say", "looking"), ("ask", "execute"), ("result", {"stopReason": "end_turn", "usage": usage})
    )
    job = server.job(task, agent=agent(mur), cwd=mur.project)
    assert (job["state"], job["output"]) == ("done", "allow_once")
    assert "own word" in job["note"]
    assert [call["tool_name"] for call in trace(job, "tool_call")] == ["execute"]
    assert trace(job, "session_end")[0]["total_input_tokens"] == 70


@pytest.mark.parametrize(
    ("last", "state", "said"),
    [
        (("result", {"stopReason": "max_tokens"}), "stopped", "max_tokens"),
        (("result", {"stopReason": "refusal"}), "stopped", "declined"),
        (("result", {"stopReason": "unheard of"}), "failed", "not ACP"),
        (("error", {"code": 429, "message": "slow down"}), "failed", "slow down"),
        (("error", {"code": -32000, "message": "who?"}), "failed", "capabilities.env.allow"),
        (("exit", 0), "stopped", "stream interrupted"),
    ],
)
def test_any_other_ending_is_named_and_keeps_the_text(server, mur, last, state, said):
    job = server.job(steps(("say", "half"), last), agent=agent(mur), cwd=mur.project)
    assert job["state"] == state
    assert said in job.get("error", job.get("settlement"))
    assert job["output"].startswith("half")


def test_an_end_without_a_word_is_not_done(server, mur):
    assert server.job(steps(), agent=agent(mur), cwd=mur.project)["stop_reason"] == "no_answer"


def test_a_program_that_does_not_speak_acp_fails_with_its_own_words(server, mur):
    job = server.job("go", agent=agent(mur, inference={"args": ["-c", "exit('bad flag')"]}))
    assert "exited with code 1" in job["error"]
    assert "bad flag" in job["error"]


def test_a_reply_that_is_begun_again_and_again_is_stopped(server, mur):
    job = server.job(steps(*[("say", "half")] * 12, ("wait", None)), agent=agent(mur), cwd=mur.project)
    assert job["stop_reason"] == "stream_interrupted"
    assert job["output"].count("half") == 1


def test_its_requests_meet_the_tool_policy(server, mur):
    name = agent(mur, policy={"bash": "ask", "edit_file": "deny"})
    for verb, chosen in (("approve", "allow_once"), ("deny", "reject_once")):
        job = server.job(steps(("ask", "execute")), agent=name, cwd=mur.project)
        assert "a execute call" in job["question"]
        mur.cli(verb, job["run_id"])
        until(lambda job=job: server.status(job["run_id"])["state"] == "done")
        assert server.output(job["run_id"]) == chosen
    job = server.job(steps(("ask", "edit")), agent=name, cwd=mur.project)
    assert "only for the calls that" in str(server.handle["warnings"])
    assert job["output"] == "reject_once"
    assert job["refused_calls"] == ["edit_file: refused by the tool policy"]


def test_it_has_no_shell_unless_the_capsule_has_and_a_call_made_unasked_is_reported(server, mur):
    name = agent(mur, shell={})
    assert server.job(steps(("ask", "execute")), agent=name, cwd=mur.project)["output"] == "reject_once"
    status = server.run(steps(("unasked", "execute"), ("unasked", "read")), agent=name, cwd=mur.project)
    assert ["`execute`" in line for line in status["warnings"] if "unasked" in line] == [True]


def test_a_job_that_waits_for_approval_can_be_cancelled(server, mur):
    job = server.job(steps(("ask", "execute")), agent=agent(mur, policy={"bash": "ask"}), cwd=mur.project)
    assert server.call("mur_job_cancel", run_id=job["run_id"])["jobs"][0]["stop_reason"] == "cancelled"


def test_it_is_told_of_a_cancel_and_resumed_in_its_session(server, mur):
    run_id = server.start(steps(("say", "working"), ("wait", None)), agent=agent(mur), cwd=mur.project)
    until(lambda: server.output(run_id))
    assert server.call("mur_job_cancel", run_id=run_id)["jobs"][0]["output"] == "working"
    assert received(mur)[-1] == "session/cancel"
    assert server.resume(run_id, message=steps(("say", "again")))["jobs"][0]["output"] == "again"
    assert received(mur)[-2:] == ["session/load", "session/prompt"]


def test_a_session_that_cannot_be_reopened_is_begun_anew_with_a_warning(server, mur):
    job = server.job(steps(("say", "first")), agent=agent(mur, "--forgetful"), cwd=mur.project)
    status = server.resume(job["run_id"], message=steps(("say", "second")))
    assert status["jobs"][0]["output"] == "second"
    assert "began the task anew" in str(status["warnings"])


def test_max_turns_and_the_spend_that_it_reports_bind_it(mur):
    server, keyed = mur.serve(env={"ITS_API_KEY": "made-up"}), {"env": {"allow": ["ITS_API_KEY"]}}
    task = steps(("ask", "read"), ("cost", 0.5), ("ask", "read"), ("wait", None))
    name = agent(mur, inference={"max_turns": 2})
    assert server.job(task, agent=name, cwd=mur.project)["stop_reason"] == "max_turns"
    status = server.run(task, agent=agent(mur, **keyed), cwd=mur.project, cost_usd=0.1)
    assert (status["stop_reason"], status["cost_usd"]) == ("cost_usd", 0.5)
    assert "not enforced within one job" in str(status["warnings"])
    assert (
        server.resume(status["run_id"], cost_usd=2, message=steps(("cost", 0.75), ("say", "done")))[
            "cost_usd"
        ]
        == 0.75
    )
