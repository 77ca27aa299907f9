"""The ways in which "OpenAI-compatible" servers have been reported to bend the format."""

import json

from tests.support.model import delta

A, B = (json.dumps({"path": name, "content": "x"}) for name in "ab")


def part(arguments, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def named(arguments, **fields):
    return part(arguments, "write_file", **fields)


# Each is a stream's tool_calls, one for each chunk, and the files that it asks for.
BENT = {
    "one index for all": ([named(A, index=0, id="1"), named(B, index=0, id="2")], "ab"),
    "one index, in pieces": (
        [named("", index=0, id="1"), part(A, index=0), named("", index=0, id="2"), part(B, index=0)],
        "ab",
    ),
    "one index and one id": ([named(A, index=0, id="1"), named(B, index=0, id="1")], "ab"),
    "one id for all": ([named(A, index=0, id="1"), named("", index=1, id="1"), part(B, index=1)], "ab"),
    "the id is the word null": ([named(A, index=0, id="null"), named(B, index=0, id="null")], "ab"),
    "numbers for ids": ([named(A, id=0), named(B, id=1)], "ab"),
    "no index, no id": ([named(A[:5]), part(A[5:]), named(""), part(B)], "ab"),
    "interleaved": (
        [named("", index=1, id="1"), named("", index=2, id="2"), part(B, index=2), part(A, index=1)],
        "ab",
    ),
    "id and name repeated": ([named(A[:5], index=0, id="1"), named(A[5:], index=0, id="1")], "a"),
    "a new id each chunk": ([named(A[:5], index=0, id="1"), part(A[5:], index=0, id="2")], "a"),
    "a new index each chunk": ([named(A[:5], index=0, id="1"), part(A[5:], index=1)], "a"),
    "blanks for absent fields": ([named(A[:5], index=0, id="1"), part(A[5:], "", index=0, id="")], "a"),
    "the name in pieces": ([part("", "write_", index=0, id="1"), part(A, "file", index=0)], "a"),
    "the name last": ([part(A, index=0, id="1"), named("", index=0)], "a"),
    "an empty call at the end": ([named(A, index=0, id="1"), part("", "", index=1, id="")], "a"),
    "the call at two indexes": ([named(A, index=0, id="1"), named(A, index=1, id="1")], "a"),
    "an object for arguments": ([named(json.loads(A), index=0, id="1")], "a"),
    "an empty object first": ([named("{}", index=0, id="1"), part(A, index=0)], "a"),
    "cumulative arguments": ([named(A[:5], index=0, id="1"), part(A[:9], index=0), part(A, index=0)], "a"),
    "the arguments once more": ([named(A[:5], index=0, id="1"), part(A[5:], index=0), part(A, index=0)], "a"),
    "encoded twice": ([named(json.dumps(A), index=0, id="1")], "a"),
    "a summary, encoded twice": ([named(A, index=0, id="1"), named(json.dumps(A), index=0, id="1")], "a"),
    "two objects in one call": ([named(A + B, index=0, id="1")], ""),
    "a whole object, then half of one": ([named(A, index=0, id="1"), part(B[:9], index=0)], ""),
}


def test_each_call_runs_once_with_its_own_arguments(server, mur, model):
    def reply(asked):
        if len(asked.messages) > 2:
            return "wrote " + "".join(
                each["content"][-2] for each in asked.messages if each["role"] == "tool"
            )
        return [*(delta(tool_calls=[each]) for each in BENT[asked.task][0]), delta("STOP")]

    model.script(reply)
    jobs = server.all_jobs(server.run(*BENT, agent=mur.agent(capabilities={}))["run_id"])
    wrote = {name: job["output"].removeprefix("wrote ") for name, job in zip(BENT, jobs, strict=True)}
    assert wrote == {name: files for name, (_, files) in BENT.items()}


def test_the_older_function_call_field(server, mur, model):
    model.script([delta("function_call", function_call={"name": "write_file", "arguments": A})], "ok")
    server.job("go", agent=mur.agent(), cwd=mur.project)
    assert (mur.project / "a").read_text() == "x"


def test_mistrals_content_parts(server, mur, model):
    model.install(mur, provider="mistral")
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    answer = [
        delta(content=[thought]),
        delta(content=[{"type": "text", "text": "fo"}]),
        delta("stop", content="ur"),
    ]
    model.script([delta("tool_calls", content=[thought], tool_calls=[named(A, id="null")])], answer)
    assert server.job("go", agent=mur.agent())["output"] == "four"
    assert model.requests[1].messages[2]["content"] == [thought]


def test_a_repeated_message_and_a_second_finish_reason_change_nothing(server, mur, model):
    again = {"choices": [{"delta": {}, "message": {"content": "once"}, "finish_reason": "stop"}]}
    model.script([delta(content="once"), again], [delta("length", content="cut"), delta("stop")])
    assert server.job("go", agent=mur.agent())["output"] == "once"
    assert server.job("go", agent="agent")["stop_reason"] == "max_tokens"
