"""Model streams: cuts, silence, retries and each provider's quirks."""

import json
import re
import time
from pathlib import Path

import pytest

from tests.support.model import APIS, BILLED, SILENCE, Http, Say, call, delta, sse
from tests.support.mur import trace

MARK = "[output truncated: the model stopped sending]"
CARD = "⚠ stopped at stream interrupted (1 iterations) — output may be incomplete · "
IDLE, FIRST = "MUR_LLM_IDLE_TIMEOUT_SECS", "MUR_LLM_FIRST_DELTA_TIMEOUT_SECS"
CAPTURED = Path(__file__).with_name("streams")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.large
def test_no_cut_at_any_byte_reads_as_complete_or_runs_a_partial_call(server, mur, model, api):
    model.install(mur, api=api)
    stream = b"".join(Say("é!", [("write_file", {"path": "f", "content": "whole"})]).events(api))
    finish = {"chat": b'"finish_reason"', "responses": b"response.completed", "messages": b"stop_reason"}[api]
    whole_from = stream.index(b"\n", stream.index(finish))
    model.script(lambda asked: "finished" if "Wrote" in asked.text else [stream[: int(asked.task)]])
    run_id = server.run(
        *map(str, range(len(stream) + 1)), agent=mur.agent(capabilities={}), max_concurrency=256
    )["run_id"]
    jobs = server.all_jobs(run_id)
    wrote = {int(file.parents[1].name): file.read_text() for file in mur.home.glob("mcp/runs/*/*/work/f")}
    assert set(wrote.values()) == {"whole"}
    assert min(wrote) >= whole_from
    assert len(stream) in wrote
    for job in jobs:
        if job["job"] in wrote:
            assert (job["state"], job["output"]) == ("done", "finished")
        elif job["state"] == "stopped":
            assert (job["stop_reason"], job["output"]) == ("stream_interrupted", f"é!\n{MARK}")
        else:
            assert job["state"] == "failed"
            assert job["output"] == ""
            assert job["job"] < stream.index("é".encode()) + 12


@pytest.mark.parametrize("api", APIS)
def test_a_quiet_stream_keeps_its_text_is_never_retried_and_resumes(mur, model, api):
    model.install(mur, api=api, **BILLED)
    model.script([*Say("half an ans" * 2000).events(api)[:2], SILENCE], "the rest")
    server = mur.serve(env={IDLE: "0.3"})
    status = server.run("go", agent=mur.agent())
    job, run_id = status["jobs"][0], status["run_id"]
    assert job["output"].endswith(f"half an ans\n{MARK}")
    assert len(model.requests) == 1
    assert job["settlement"].startswith(CARD)
    assert IDLE in job["settlement"]
    assert job["settlement"] in server.text
    assert status["cost_usd"] > 5, "the usage that was lost is estimated"
    assert server.call("mur_job_output", run_id=run_id)["settlement"].startswith(CARD)
    assert server.resume(run_id)["jobs"][0]["output"] == "the rest"
    assert "half an ans" in model.requests[1].text


def test_a_slow_reply_outlasts_the_idle_bound_many_times_with_heartbeats(mur, model):
    mur.configure(runs={"heartbeat_interval_secs": 0.2})
    slow = [
        part
        for n in range(30)
        for part in (0.1, delta(**{"content" if n % 10 == 9 else "reasoning_content": "x"}))
    ]
    model.script([*slow, delta("stop")])
    job = mur.serve(env={IDLE: "0.6", FIRST: "1"}).job("go", agent=mur.agent())
    assert (job["state"], job["output"]) == ("done", "xxx")
    assert len(trace(job, "turn/heartbeat")) >= 10


def test_pings_stretch_a_wait_only_to_the_longer_bound(server, mur, model):
    agent = mur.agent(inference={"idle_timeout_secs": 0.4, "first_delta_timeout_secs": 2})
    pings = [0.05, b": ping\n\n"]
    model.script(
        [delta(content="a"), *pings * 20, delta("stop", content="b")], [delta(content="a"), *pings * 400]
    )
    assert server.job("go", agent=agent)["output"] == "ab"
    job = server.job("go", agent=agent)
    assert job["stop_reason"] == "stream_interrupted"
    assert FIRST in job["settlement"]
    assert 2000 <= trace(job, "session_end")[0]["duration_ms"] < 10_000


def test_a_junk_bound_is_refused_with_a_warning(mur, model):
    model.script([0.2, delta("stop", content="fine")])
    server = mur.serve(env={IDLE: "0", FIRST: "soon"})
    assert server.job("go", agent=mur.agent())["state"] == "done"
    assert [
        re.search(r"MUR_LLM_\w+|$", warning)[0]
        for warning in server.handle["warnings"]
        if "keeping 300s" in warning
    ] == [FIRST, IDLE]


def test_with_nothing_usable_it_retries_and_then_falls_back(server, mur, model):
    mur.write(
        "models.yaml",
        {"models": {"main": model.entry(), "spare": model.entry(model="spare", api="messages")}},
    )
    half_call = delta(
        tool_calls=[{"index": 0, "id": "a", "function": {"name": "bash", "arguments": '{"comm'}}]
    )
    overloaded = {"type": "error", "error": {"type": "overloaded_error"}}
    model.script(
        [delta(role="assistant"), SILENCE],
        [half_call],
        [{"error": {"message": "boom"}}],
        [overloaded],
        None,
        "saved",
    )
    job = server.job(
        "go", agent=mur.agent(inference={"fallback_chain": ["spare"], "first_delta_timeout_secs": 2})
    )
    assert job["output"] == "saved"
    assert [asked.body["model"] for asked in model.requests] == ["scripted"] * 3 + ["spare"] * 3


@pytest.mark.parametrize("headers", [{"retry-after-ms": "1200", "Retry-After": "50"}, {"Retry-After": "1.2"}])
def test_retry_after_is_honoured(server, mur, model, headers):
    times = []
    steps = [Http(429, "maximum context length per minute", headers), "ok"]
    model.script(lambda _: times.append(time.monotonic()) or steps.pop(0))
    assert server.job("go", agent=mur.agent())["state"] == "done"
    assert 1.2 <= times[1] - times[0] < 20


@pytest.mark.parametrize(
    ("refusal", "requests"),
    [
        (Http(401), 1),
        (Http(503, headers={"x-should-retry": "false"}), 1),
        (Http(408, headers={"Retry-After": "Sat, 01 Jan 2000 00:00:00 GMT"}), 3),
    ],
)
def test_only_some_refusals_are_retried(server, mur, model, refusal, requests):
    model.script(refusal)
    assert f"HTTP {refusal.status}" in server.job("go", agent=mur.agent())["error"]
    assert len(model.requests) == requests


@pytest.mark.parametrize("api", APIS)
def test_max_tokens_and_invalid_json_never_run_a_call(server, mur, model, api):
    model.install(mur, api=api, max_tokens=7)
    write = {"path": "f", "content": "x"}
    model.script(
        Say("so", [("write_file", write)], out_of_tokens=True),
        Say(calls=[("write_file", json.dumps(write)[:-2])]),
        "ok",
    )
    assert server.job("go", agent=mur.agent(), cwd=mur.project)["stop_reason"] == "max_tokens"
    assert server.job("go", agent="agent", cwd=mur.project)["state"] == "done"
    assert "not valid JSON" in model.requests[-1].text
    assert not (mur.project / "f").exists()
    assert model.requests[0].body["max_output_tokens" if api == "responses" else "max_tokens"] == 7


@pytest.mark.parametrize(("name", "api"), [("openai", "chat"), ("anthropic", "messages")])
def test_streams_captured_from_llama_cpp(server, mur, model, name, api):
    model.install(mur, api=api)
    overflow = Http(400, json.loads((CAPTURED / f"{name}_overflow.sse").read_text()))
    model.script(
        [(CAPTURED / f"{name}_cut.sse").read_bytes()],
        overflow,
        [(CAPTURED / f"{name}_tool.sse").read_bytes()],
        "ok",
    )
    assert server.job("go", agent=mur.agent(), cwd=mur.project)["stop_reason"] == "max_tokens"
    assert "E-LLM-003" in server.job("go", agent="agent")["error"]
    assert not list(mur.project.iterdir())
    assert server.job("go", agent="agent", cwd=mur.project)["state"] == "done"
    assert len(list(mur.project.iterdir())) == 1


def test_gemini_and_deepseek_get_back_what_they_insist_on(server, mur, model):
    signature = {"google": {"thought_signature": "sig"}}
    calls = [
        {"function": {"name": "write_file", "arguments": json.dumps({"path": name, "content": ""})}}
        for name in "ab"
    ]
    reply = [
        delta(reasoning_content="hm"),
        delta(tool_calls=[calls[0] | {"extra_content": signature}]),
        delta("stop", tool_calls=calls[1:]),
    ]
    model.script(
        reply,
        [
            b'data: {"choices":[{"delta":{"content":"a\xe2\x80\xa8b\\ud83d"}}]}\n\n',
            b'data: {"choices":[{"delta":{"content":"\\ude00"},"finish_reason":"stop"}]}\n\n',
        ],
    )
    job = server.job("go", agent=mur.agent(), cwd=mur.project)
    assert Path(job["folder"], "out/result.txt").read_text() == "a\u2028b😀"
    said, *results = model.requests[1].messages[2:]
    assert said["reasoning_content"] == "hm"
    assert said["tool_calls"][0]["extra_content"] == signature
    assert len({result["tool_call_id"] for result in results}) == 2
    assert sorted(path.name for path in mur.project.iterdir()) == ["a", "b"]
    assert model.requests[0].body["stream_options"] == {"include_usage": True}


def test_anthropic_thinking_goes_back_signed_and_is_stripped_on_fallback(server, mur, model):
    mur.write(
        "models.yaml",
        {"models": {"main": model.entry(api="messages", secret="text:k", **BILLED), "spare": model.entry()}},
    )
    events = call("read_file", path="f").events("messages")
    thinking = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 1, "cache_read_input_tokens": 989}}},
        {"type": "content_block_start", "index": 9, "content_block": {"type": "thinking", "thinking": ""}},
        {
            "type": "content_block_delta",
            "index": 9,
            "delta": {"type": "thinking_delta", "thinking": "secretly"},
        },
        {"type": "content_block_delta", "index": 9, "delta": {"type": "signature_delta", "signature": "sig"}},
    ]
    model.script(thinking + events[1:], Http(400), "ok")
    assert server.job("go", agent=mur.agent(inference={"fallback_chain": ["spare"]}))["cost_usd"] == 1
    first, second, third = model.requests
    assert first.body["cache_control"] == {"type": "ephemeral"}
    assert first.body["tools"][0]["eager_input_streaming"]
    assert (first.headers["anthropic-version"], first.headers["x-api-key"]) == ("2023-06-01", "k")
    assert second.messages[1]["content"][0] == {
        "type": "thinking",
        "thinking": "secretly",
        "signature": "sig",
    }
    assert second.messages[1]["content"][1]["input"] == {"path": "f"}
    assert "secretly" not in third.text


def test_anthropics_newer_stop_reasons(server, mur, model):
    model.install(mur, api="messages")

    def ending(reason):
        return [
            *Say("text").events("messages")[:2],
            {"type": "message_delta", "delta": {"stop_reason": reason}},
        ]

    model.script(
        ending("pause_turn"), ending("refusal"), ending("model_context_window_exceeded"), ending("unheard_of")
    )
    assert "declined" in server.job("go", agent=mur.agent())["error"]
    assert [server.job("go", agent="agent")["stop_reason"] for _ in "ab"] == [
        "max_tokens",
        "stream_interrupted",
    ]


def test_responses_reasoning_goes_back_with_its_call(server, mur, model):
    model.install(mur, api="responses")
    reasoning = {"type": "reasoning", "id": "r", "encrypted_content": "sealed", "summary": []}
    function = {"type": "function_call", "call_id": "c", "name": "read_file", "arguments": '{"path": "f"}'}
    model.script([{"type": "response.completed", "response": {"output": [reasoning, function]}}], "ok")
    server.job("go", agent=mur.agent())
    assert model.requests[1].messages[1:3] == [reasoning, function]
    assert model.requests[1].body["store"] is False


def test_the_max_tokens_field_suits_the_model(server, mur, model):
    model.script("ok")
    for fields, name in [
        ({"provider": "openai", "model": "gpt-5.5"}, "max_completion_tokens"),
        ({"provider": "mistral"}, "max_tokens"),
    ]:
        model.install(mur, max_tokens=5, **fields)
        server.job("go", agent=mur.agent())
        assert [key for key in model.requests[-1].body if key.startswith("max_")] == [name]


@pytest.mark.parametrize(
    ("api", "response"),
    [
        ("chat", {"choices": [{"message": {"content": "late"}, "finish_reason": "stop"}]}),
        ("messages", {"content": [{"type": "text", "text": "late"}], "stop_reason": "end_turn"}),
        (
            "responses",
            {"status": "completed", "output": [{"type": "message", "content": [{"text": "late"}]}]},
        ),
    ],
)
def test_an_unstreamed_request_has_no_silence_bound(mur, model, api, response):
    model.install(mur, api=api, stream=False)
    model.script(lambda _: model.closed.wait(0.5) or Http(200, response))
    assert mur.serve(env={FIRST: "0.1", IDLE: "0.1"}).job("go", agent=mur.agent())["output"] == "late"


def test_a_deadline_cuts_a_live_reply_and_keeps_what_arrived(server, mur, model):
    model.script([sse(delta(content="so far")), SILENCE])
    job = server.job("go", agent=mur.agent(), deadline="3s")
    assert (job["stop_reason"], job["output"]) == ("deadline", "so far")
