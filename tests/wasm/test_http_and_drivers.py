"""Components that use the network, and drivers, as small as they can be. tests/interop has real ones."""

import json

import pytest

from tests.support.components import BALLOON, place, wat_fetcher, wat_tool
from tests.support.model import call
from tests.support.mur import trace

ONE = [{"description": "go"}]


def fetcher(mur, name, allow, **options):
    grants = {"network": {"allow": allow}}
    return place(mur, f"capsules/{name}", wat_fetcher(**options), runtime="tool", capabilities=grants)


@pytest.fixture
def origin(model):
    model.pages["/"] = "here"
    return model.url.split("/")[2]


def test_a_guest_reaches_only_the_hosts_that_are_listed(server, mur, origin):
    assert server.job(origin, agent=fetcher(mur, "listed", [origin]))["output"] == "200"
    for name, allow in {"closed": [], "other": ["example.invalid"], "open": ["*"]}.items():
        job = server.job(origin, agent=fetcher(mur, name, allow))
        assert (job["output"], job["denied_hosts"]) == ("403", [origin]), name


def test_every_version_of_the_interface_is_held_to_the_list(server, mur, origin):
    names = [fetcher(mur, f"v{patch}", [], version=f"0.2.{patch}") for patch in range(13)]
    jobs = [{"description": origin, "agent": name} for name in names]
    run_id = server.call("parallel_jobs", jobs=jobs)["run_id"]
    assert [job["output"] for job in server.wait(run_id)["jobs"]] == ["403"] * 13


def test_the_scheme_and_the_authority_both_count(server, mur, origin):
    for scheme in ("HTTPS", None):
        job = server.job("127.0.0.1", agent=fetcher(mur, "tls", ["http://127.0.0.1"], scheme=scheme))
        assert job["denied_hosts"] == ["127.0.0.1:443"]
    # The origin speaks no TLS, so the gateway's handshake fails.
    assert server.job(origin, agent=fetcher(mur, "tls", [origin], scheme="HTTPS"))["output"] == "502"
    assert server.job(origin, agent=fetcher(mur, "nowhere", [origin], addressed=False))["output"] == "000"


def test_a_tools_own_entry_narrows_its_capsules_hosts(server, mur, model, origin):
    place(mur, "capsules/agent/get", wat_fetcher(fixed=origin), runtime="tool")
    for own, expected in ((None, "200"), ({"env": {"allow": []}}, "403")):
        entry = {"name": "get", "source": "get", "capabilities": own}
        model.script(call("get"), lambda asked: asked.last)
        agent = mur.agent(capabilities={"network": {"allow": [origin]}}, artifacts=[entry])
        assert server.job("go", agent=agent)["output"] == expected


def driven(mur, component, limits=None, **inference):
    place(mur, "capsules/agent/d", component, runtime="driver")
    return mur.agent(
        artifacts=[{"name": "d", "runtime": "driver", "source": "d"}],
        inference={"driver": {"artifact": "d"}, **inference},
        capabilities={"limits": limits},
    )


def answering(answer):
    text = json.dumps(answer).encode()
    data = "".join(f"\\{byte:02x}" for byte in text)
    body = f"(local.set $text (i32.const 512)) (local.set $size (i32.const {len(text)}))"
    return wat_tool(body, f'(data (i32.const 512) "{data}")')


def test_a_drivers_answer_is_the_reply(server, mur, model):
    blocks = [{"type": "thinking", "text": "hm"}, {"type": "text", "text": "héllo"}]
    usage = {"input_tokens": 7, "cached_tokens": 3, "output_tokens": 2}
    job = server.job(
        "go", agent=driven(mur, answering({"content": blocks, "stop_reason": "end_turn", "usage": usage}))
    )
    assert (job["state"], job["output"], model.requests) == ("done", "héllo", [])
    assert [(each["input_tokens"], each["output_tokens"]) for each in trace(job, "inference")] == [(10, 2)]


def test_a_driver_that_fails_is_named_and_the_chain_goes_on(server, mur, model):
    model.script("spared")
    for component, expected in [
        (answering({"stop_reason": "error", "error": "no such model"}), "its driver reported no such model"),
        (answering({"stop_reason": "maybe", "content": []}), "gave the stop_reason maybe"),
        (answering([]), "answer is malformed"),
        (wat_tool(BALLOON), "memory_bytes is 4194304"),
    ]:
        assert expected in server.job("go", agent=driven(mur, component, {"memory_bytes": "4MiB"}))["error"]
    assert server.job("go", agent=driven(mur, answering([]), fallback_chain=["main"]))["output"] == "spared"


def test_a_driver_that_cannot_run_is_refused_at_dispatch(server, mur, model):
    absent = mur.agent(
        artifacts=[{"name": "acme/d", "runtime": "driver"}],
        inference={"model": "m", "driver": {"artifact": "acme/d"}},
    )
    assert "E-RUN-008" in server.error("parallel_jobs", jobs=ONE, agent=absent)
    assert "no address" in server.error("parallel_jobs", jobs=ONE, agent=driven(mur, wat_tool(), model="m"))
