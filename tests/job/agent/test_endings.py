"""An agent is `done` only when it has answered, and status says what was refused on the way."""

from itertools import count, cycle

import pytest
from mcp.types import ElicitResult

from tests.support.model import Say, call, delta

CALL = '{"name": "read_file", "arguments": {"path": "f"}}'
WRITTEN_CALLS = [
    CALL,
    f"I will read it.\n```json\n{CALL}\n```",
    f"<tool_call>\n{CALL}\n</tool_call>",
    "Let me look.\n<function=read_file>\n<parameter=path>f",
    f"[TOOL_CALLS][{CALL}]",
    '[TOOL_CALLS]read_file{"path": "f"}',
    '<|python_tag|>{"name": "read_file", "parameters": {"path": "f"}}',
    '{"tool_calls": [{"function": {"name": "read_file", "arguments": "{}"}}]}',
    '{"name": "write_file", "arguments": {"content": "a "quoted" word"}}',
    '[read_file(path="f")]',
    '<function_calls>\n<invoke name="read_file">',
    "<think>all of it was thought</think>\n",
]
ANSWERS = [
    f"The parser now reads `<tool_call>{CALL}`.",
    f"A call looks like this:\n```\n<tool_call>{CALL}</tool_call>\n```\nThe tests cover it.",
    '{"name": "left-pad", "arguments": ["text", "width"]}',
    '{"steps": [{"member": "coder", "task": "use read_file"}]}',
    "I used read_file(path=f) and found nothing.",
]


def test_a_call_written_as_text_is_no_answer_but_talk_of_one_is(server, mur, model):
    texts = [*WRITTEN_CALLS, *ANSWERS]
    model.script(lambda asked: texts[int(asked.task)])
    run_id = server.run(*map(str, range(len(texts))), agent=mur.agent(capabilities={}))["run_id"]
    endings = {text: job.get("stop_reason") for text, job in zip(texts, server.all_jobs(run_id), strict=True)}
    assert endings == dict.fromkeys(WRITTEN_CALLS, "no_answer") | dict.fromkeys(ANSWERS)
    assert len(model.requests) == 2 * len(WRITTEN_CALLS) + len(ANSWERS)


def test_a_reminder_can_help_each_time(server, mur, model):
    model.script(CALL, call("read_file", path="f"), "", "the answer")
    job = server.job("go", agent=mur.agent())
    assert (job["state"], job["output"]) == ("done", "the answer")
    assert "written as text" in model.requests[1].last
    assert "was empty" in model.requests[3].last


def test_an_empty_last_reply_does_not_borrow_earlier_words(server, mur, model):
    model.script(Say("I will now edit the file.", [("read_file", {"path": "f"})]), "", "", "edited")
    job = server.job("go", agent=mur.agent())
    assert (job["state"], job["stop_reason"], job["output"]) == ("stopped", "no_answer", "")
    assert "empty reply" in job["settlement"]
    assert server.resume(job["run_id"])["jobs"][0]["output"] == "edited"


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("chat", [delta(refusal="I cannot help."), delta("stop")]),
        (
            "responses",
            [
                {"type": "response.refusal.delta", "delta": "I cannot help."},
                {"type": "response.completed", "response": {}},
            ],
        ),
    ],
)
def test_openais_refusal_is_not_done(server, mur, model, api, reply):
    model.install(mur, api=api)
    model.script(reply)
    job = server.job("go", agent=mur.agent())
    assert job["state"] == "failed"
    assert "declined the task: I cannot help." in job["settlement"]


def test_status_names_each_refused_call_and_who_refused(server, mur, model):
    rules = [{"pattern": "bash", "policy": "deny"}, {"pattern": "write_file", "policy": "ask"}]
    calls = [
        ("bash", {"command": "true"}),
        ("read_file", {"path": "/proc/self/environ"}),
        ("write_file", {"path": "f", "content": ""}),
    ]
    model.script(Say(calls=calls), "all done")
    run_id = server.run("go", agent=mur.agent(entitlements={"tools": rules}))["run_id"]
    mur.cli("deny", run_id)
    assert server.wait(run_id)["jobs"][0]["refused_calls"] == [
        "bash: refused by the tool policy",
        "read_file: refused by the capsule's grants",
        "write_file: refused by a person",
    ]
    assert "refused by a person" in server.text
    assert len(server.resume(run_id, message="more")["jobs"][0]["refused_calls"]) == 3


def test_a_client_that_declines_by_itself_is_not_called_a_person(mur, model):
    async def decline(context, params):
        return ElicitResult(action="decline")

    server = mur.serve(elicitation_callback=decline)
    model.script(call("bash", command="true"), "done")
    run_id = server.start("go", agent=mur.agent(entitlements={"tools": [{"pattern": "*", "policy": "ask"}]}))
    while (status := server.wait(run_id))["state"] != "done":
        pass
    assert status["jobs"][0]["refused_calls"] == ["bash: refused by the MCP client"]
    assert "person" not in model.requests[-1].last


@pytest.mark.parametrize("commands", [["ls", "pwd"], ["ls", "seq 9000", "ls", "pwd"]])
def test_a_cycle_with_the_same_results_is_stuck(server, mur, model, commands):
    going_round = cycle(commands)
    model.script(lambda _: call("bash", command=next(going_round)))
    assert (
        server.job("go", agent=mur.agent(limits={"stuck": "0.2s"}), deadline="60s")["stop_reason"] == "stuck"
    )


@pytest.mark.parametrize("second", ["date +%N", "echo >> f"])
def test_a_cycle_that_sees_or_makes_a_change_is_progress(server, mur, model, second):
    model.script(*[call("bash", command="sleep 0.1"), call("bash", command=second)] * 16, "done")
    assert server.job("go", agent=mur.agent(limits={"stuck": "1s"}))["state"] == "done"


def test_the_same_slow_check_after_each_new_step_is_progress(server, mur, model):
    numbers = count()
    model.script(
        *[lambda _: call("bash", command=f"true {next(numbers)}"), call("bash", command="sleep 0.4")] * 2,
        "done",
    )
    assert server.job("go", agent=mur.agent(limits={"stuck": "0.3s"}))["state"] == "done"
