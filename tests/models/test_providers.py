"""Each provider's rules, which the scripted model enforces, and its prices."""

import socket
import socketserver
import threading
from contextlib import suppress
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from tests.support.model import BILLED, Http, Say, call, delta
from tests.support.mur import Gate, trace, until

ONE = [{"description": "go"}]
CLAUDE = {"provider": "anthropic", "model": "claude-sonnet-5-5"}
ROUTED = {"provider": "openrouter", "model": "anthropic/claude-sonnet-5.5"}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def thinks(tool, **arguments):
    return Say(calls=[(tool, arguments)], thinking=f"I need {tool}")


def signatures(asked):
    return asked.text.count('"signature"')


@pytest.mark.parametrize("entry", [CLAUDE, ROUTED])
def test_the_prefix_outlasts_a_long_command_a_refusal_and_a_resume(server, mur, model, entry):
    model.install(mur, **entry)
    gate = Gate(mur.project)
    (mur.project / "AGENTS.md").write_text("Use tabs.")
    model.script(
        thinks("bash", command=gate.command),
        lambda _: gate.open() or Say("waiting", thinking="it runs"),
        thinks("write_file", path="AGENTS.md", content="Use spaces."),
        thinks("read_file", path="/proc/self/environ"),
        Say("finished", thinking="that is all"),
    )
    job = server.job("go", agent=mur.agent(lifecycle={"shell_grace_secs": 0.05}), cwd=mur.project)
    assert server.resume(job["run_id"], message="more")["state"] == "done"
    assert [signatures(asked) for asked in model.requests] == [0, 1, 2, 3, 4, 5]
    for before, after in pairwise(model.requests):
        assert after.messages[: len(before.messages)] == before.messages
    assert model.requests[-1].body["cache_control"] == {"type": "ephemeral"}


@pytest.mark.parametrize("entry", [CLAUDE, ROUTED])
def test_a_tool_denied_since_is_kept_in_the_prefix_and_a_new_one_drops_the_blocks(server, mur, model, entry):
    model.install(mur, **entry)
    model.script(Say("one", thinking="first"), thinks("bash", command="touch f"), Say("two", thinking="so"))
    run_id = server.job("go", agent=mur.agent(), cwd=mur.project)["run_id"]
    mur.agent(entitlements={"tools": [{"pattern": "bash", "policy": "deny"}]})
    server.resume(run_id, message="more")
    assert signatures(model.requests[-1]) == 2
    assert not (mur.project / "f").exists()
    mur.agent(capabilities={"shell": {"allow": ["bash", "git"]}})
    server.resume(run_id, message="with git")
    assert "git" in model.requests[-1].tools
    assert signatures(model.requests[-1]) == 0
    assert server.resume(run_id, message="again")["state"] == "done"
    assert signatures(model.requests[-1]) == 1


def test_reasoning_that_is_refused_all_the_same_is_forgotten(server, mur, model):
    model.install(mur, **CLAUDE)
    other_account = Http(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    model.script(thinks("read_file", path="f"), other_account, thinks("read_file", path="g"), "ok")
    assert server.job("go", agent=mur.agent())["state"] == "done"
    assert [signatures(asked) for asked in model.requests] == [0, 1, 0, 1]


def test_a_reply_that_fills_the_context_is_compacted_and_asked_again(server, mur, model):
    model.install(mur, **CLAUDE)
    full = {"type": "message_delta", "delta": {"stop_reason": "model_context_window_exceeded"}}
    model.script(
        thinks("bash", command="seq 99"), [*Say("hal").events("messages")[:2], full], "notes", "whole"
    )
    job = server.job("go", agent=mur.agent())
    assert (job["state"], job["output"], len(trace(job, "compaction"))) == ("done", "whole", 1)
    assert signatures(model.requests[-1]) == 0


@pytest.mark.parametrize(
    ("entry", "sent"),
    [
        (CLAUDE, {"max_tokens": 64_000}),
        (CLAUDE | {"params": {"max_tokens": 99_000}}, {"max_tokens": 99_000}),
        ({"provider": "azure", "model": "our-deployment", "max_tokens": 5}, {"max_completion_tokens": 5}),
        ({"provider": "azure", "params": {"max_tokens": 5}}, {"max_completion_tokens": 5}),
        ({"api": "responses", "params": {"max_tokens": 5}}, {"max_output_tokens": 5}),
    ],
)
def test_the_bound_on_a_reply(server, mur, model, entry, sent):
    model.install(mur, **entry)
    model.script("ok")
    server.job("go", agent=mur.agent())
    assert {key: value for key, value in model.requests[0].body.items() if key.startswith("max_")} == sent


@pytest.mark.parametrize(
    ("entry", "field", "bound"),
    [
        (CLAUDE | {"model": "claude-3-5-haiku"}, "max_tokens", 8192),
        ({"provider": "gateway", "max_tokens": 5}, "max_completion_tokens", 5),
    ],
)
def test_a_wrong_guess_at_the_bound_is_corrected_once(server, mur, model, entry, field, bound):
    model.install(mur, **entry)
    model.script(call("read_file", path="f"), "ok")
    assert server.job("go", agent=mur.agent())["state"] == "done"
    assert "max_tokens" in model.rejected.pop()
    assert [asked.body[field] for asked in model.requests[1:]] == [bound, bound]


def test_deepseek_gets_its_reasoning_back_on_every_turn(server, mur, model):
    model.install(mur, provider="deepseek")
    model.script(call("read_file", path="f"), Say("text alone", thinking="pondering"))
    run_id = server.job("go", agent=mur.agent())["run_id"]
    assert server.resume(run_id, message="more")["state"] == "done"
    assert model.requests[-1].messages[-2]["reasoning_content"] == "pondering"


@pytest.mark.parametrize(
    "spare",
    [{"provider": name} for name in ("mistral", "gemini", "deepseek", "azure", "anthropic")]
    + [{"api": "responses"}],
)
def test_a_fallback_model_accepts_what_another_provider_wrote(server, mur, model, spare):
    mur.write(
        "models.yaml", {"models": {"main": model.entry(), "spare": model.entry(model="spare", **spare)}}
    )
    odd = {"id": "functions.read_file:0" * 4, "function": {"name": "read_file", "arguments": '{"path": "f"}'}}
    first = [delta(reasoning_content="hm"), delta("tool_calls", tool_calls=[odd])]
    model.script(first, first, Say(" "), lambda asked: "ok" if asked.body["model"] == "spare" else Http(401))
    assert server.job("go", agent=mur.agent(inference={"fallback_chain": ["spare"]}))["output"] == "ok"


def spent(**usage):
    return [delta("stop", content="ok"), {"choices": [], "usage": usage}]


def claude_spent(**usage):
    return [{"type": "message_start", "message": {"usage": usage}}, *Say("ok").events("messages")[1:]]


CACHED = claude_spent(input_tokens=500, cache_read_input_tokens=99_500)
RATES = {"input_cost_per_1k": 0.002, "output_cost_per_1k": 0}
WRITTEN = {
    "input_tokens": 100_000,
    "output_tokens": 1,
    "input_tokens_details": {"cache_write_tokens": 100_000},
}


@pytest.mark.parametrize(
    ("entry", "reply", "usd"),
    [
        (
            {"provider": "gemini", "model": "gemini-3-pro-preview"},
            spent(prompt_tokens=1000, completion_tokens=100, total_tokens=11_100),
            0.1232,
        ),
        (CLAUDE | RATES, CACHED, 0.01095),
        (CLAUDE | RATES | {"cache_read_cost_per_1k": 0.001}, CACHED, 0.1005),
        (
            {"provider": "openai", "model": "gpt-5.6", "api": "responses"},
            [
                Say("ok").events("responses")[1],
                {"type": "response.completed", "response": {"usage": WRITTEN}},
            ],
            0.62503,
        ),
        (
            BILLED | {"cache_write_cost_per_1k": 2},
            spent(prompt_tokens=30, completion_tokens=1, prompt_tokens_details={"cache_write_tokens": 20}),
            0.051,
        ),
        (ROUTED, spent(prompt_tokens=1, completion_tokens=1, cost=0.25), 0.25),
        ({"provider": "vllm"}, "ok", None),
        ({"provider": "vllm", "cost_per_1k_tokens": 1}, "ok", 0.11),
    ],
)
def test_costs(server, mur, model, entry, reply, usd):
    model.install(mur, **entry)
    model.script(reply)
    assert server.run("go", agent=mur.agent(capabilities={})).get("cost_usd") == usd


def test_an_overload_is_waited_out_in_view(server, mur, model):
    model.install(mur, **CLAUDE)
    soon = Http(529, OVERLOADED, {"Retry-After": "0"})
    model.script(soon, soon, [OVERLOADED], "at last")
    run_id = server.start("go", agent=mur.agent())
    waiting = until(
        lambda: "3 attempts" in (job := server.status(run_id)["jobs"][0]).get("activity", "") and job
    )
    assert waiting["activity"].startswith("trying again in 2s: claude-sonnet-5-5 gave no answer")
    job = server.wait(run_id)["jobs"][0]
    assert (job["output"], job.get("activity")) == ("at last", None)


def test_waiting_ends_at_the_deadline_or_retry_for_and_a_fallback_comes_first(server, mur, model):
    entries = {"main": model.entry(), "spare": model.entry(model="spare"), "brief": model.entry(retry_for=1)}
    mur.write("models.yaml", {"models": entries})
    model.script(
        lambda asked: "ok" if asked.body["model"] == "spare" else Http(529, "", {"Retry-After": "200"})
    )
    job = server.job("go", agent=mur.agent(), deadline="2s")
    assert job["stop_reason"] == "deadline"
    assert "HTTP 529" in job["note"]
    assert server.job("go", agent=mur.agent(inference={"fallback_chain": ["spare"]}))["output"] == "ok"
    assert "retry_for" in server.job("go", agent=mur.agent(inference={"model_ref": "brief"}))["error"]


@pytest.mark.parametrize(
    "code", ["enforced_spend_limit_reached", "project_spend_limit_exceeded", "insufficient_quota"]
)
def test_a_spending_cap_fails_at_once(server, mur, model, code):
    model.script(Http(429, {"error": {"type": "rate_limit_error", "code": code}}, {"Retry-After": "1"}))
    job = server.job("go", agent=mur.agent())
    assert (job["state"], len(model.requests)) == ("failed", 1)
    assert "at its spending cap" in job["settlement"]
    assert code in job["settlement"]


def test_a_key_is_read_once_and_again_when_it_is_refused(server, mur, model):
    (key := mur.folder / "key").write_text("first")
    model.install(mur, secret=f"cmd:cat {key}")
    renew = lambda _: key.write_text("second") and call("bash", command="true")  # noqa: E731
    model.script(renew, Http(401), "done")
    assert server.job("go", agent=mur.agent())["output"] == "done"
    sent = [asked.headers["Authorization"].split()[1] for asked in model.requests]
    assert sent == ["first", "first", "second"]


def test_an_overload_in_mid_reply_is_named(server, mur, model):
    model.install(mur, **CLAUDE)
    model.script([*Say("half").events("messages")[:2], OVERLOADED])
    job = server.job("go", agent=mur.agent())
    assert job["stop_reason"] == "stream_interrupted"
    assert "the provider was overloaded in mid-reply" in job["settlement"]
    assert "TIMEOUT" not in job["settlement"]


def ollama(*replies, window=4096):
    """Reads half of its context when a prompt does not fit, and says nothing of it."""
    replies = list(replies)

    def reply(asked):
        tokens = len(asked.text) // 3 + 400 * bool(asked.tools)
        if tokens > window:
            return Say(calls=[("bash", {"command": "touch confused"})], tokens=(window // 2 + 2, 5))
        said = replies.pop(0) if asked.tools else Say("notes")
        return Say(said.text, said.calls, tokens=(tokens, 5))

    return reply


def test_a_request_that_ollama_cut_is_not_acted_on(server, mur, model):
    model.install(mur, provider="ollama")
    model.script(ollama(call("bash", command="seq 3000"), Say("finished")))
    status = server.run("go", agent=mur.agent(), cwd=mur.project)
    assert status["jobs"][0]["output"] == "finished"
    assert "OLLAMA_CONTEXT_LENGTH" in status["warnings"][0]
    too_long = server.job("word " * 5000, agent="agent", cwd=mur.project)
    assert "E-LLM-003" in too_long["error"]
    assert "OLLAMA_CONTEXT_LENGTH" in too_long["error"]
    assert not (mur.project / "confused").exists()


def test_ollama_dropping_the_oldest_messages_is_noticed(server, mur, model):
    model.install(mur, provider="ollama")
    steps = [Say(calls=[("bash", {"command": f"seq {n} 600"})], tokens=(n, 5)) for n in (1, 2, 3)]
    steps[0].tokens, steps[1].tokens, steps[2].tokens = (400, 5), (3900, 5), (3400, 5)
    model.script(*steps, "notes", "finished")
    assert [
        event["input_tokens"] for event in trace(server.job("go", agent=mur.agent()), "context_truncated")
    ] == [3400]


def test_where_ollama_tells_its_context_nothing_is_cut(server, mur, model):
    model.install(mur, provider="ollama")
    model.pages["/api/ps"] = {"models": [{"name": "scripted:latest", "context_length": 4096}]}
    model.script(ollama(call("bash", command="seq 3000"), Say("finished")))
    job = server.job("go", agent=mur.agent())
    assert (job["output"], len(trace(job, "compaction")), trace(job, "context_truncated")) == (
        "finished",
        1,
        [],
    )


def test_murs_own_profile_finds_its_bundled_model_or_says_what_to_set(server, mur, model):
    shipped = {
        "name": "mur",
        "model": {"provider": "local", "name": "Qwen3.5-2B-MLX-4bit", "params": {"max_tokens": 1024}},
        "mcp_servers": [],
        "entitlements": {
            "network": {"outbound": {"mode": "restricted", "allow_hosts": ["localhost", "127.0.0.1"]}},
            "processes": {"spawn": {"mode": "none"}},
        },
    }
    mur.write("agents/mur/profile.yaml", shipped)
    mur.configure(parallel_jobs={"targets": ["mur"]})
    assert "MUR_LOCAL_LLM_BASE_URL" in server.error("parallel_jobs", jobs=ONE, agent="mur")
    mur.write("runtime/local_llm.url", f"{model.url}\n")
    model.script("hello")
    assert server.job("go", agent="mur")["output"] == "hello"
    assert model.requests[0].body["max_tokens"] == 1024


class _Socks(socketserver.StreamRequestHandler):
    """Takes every connection to the scripted model."""

    rbufsize = 0

    def handle(self):
        self.request.recv(64)
        self.wfile.write(self.server.greeting)
        if not self.request.recv(512):
            return
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(("127.0.0.1", self.server.model_port)) as model:
            threading.Thread(target=self.relay, args=(self.request, model), daemon=True).start()
            self.relay(model, self.request)

    def relay(self, source, sink):
        with suppress(OSError):  # the other direction has ended, and closed both
            while data := source.recv(65536):
                sink.sendall(data)


@pytest.mark.parametrize(
    ("scheme", "greeting", "expected"),
    [
        ("socks5h", b"\5\0", "✓ done"),
        ("socks5h", b"HTTP/1.1 400", "SOCKS proxy"),
        ("socks4", b"", "ALL_PROXY"),
    ],
)
def test_a_socks_proxy_is_used_or_named(mur, model, scheme, greeting, expected):
    model.install(mur, base_url="http://model.invalid/v1")
    model.script("ok")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Socks) as proxy:
        proxy.daemon_threads = True
        proxy.greeting, proxy.model_port = greeting, urlsplit(model.url).port
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        server = mur.serve(env={"ALL_PROXY": f"{scheme}://127.0.0.1:{proxy.server_address[1]}"})
        job = server.job("go", agent=mur.agent())
        proxy.shutdown()
    assert expected in job["settlement"]
    assert "E-RUN-099" not in job.get("error", "")
