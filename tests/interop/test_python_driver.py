"""The manual's driver, built with componentize-py. Like Murmur's own, it calls a cut stream `end_turn`."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from mur_mcp.job.seam import TRUNCATION_MARK
from tests.support.components import COMPONENTIZE
from tests.support.model import BILLED, SILENCE, Http, Say, call
from tests.support.mur import REPOSITORY, Mur, files_holding, trace

pytestmark = pytest.mark.interop
KEY = "made-up-for-this-test-1234"
PAGE = (REPOSITORY / "docs/python-driver.md").read_text()
HALF = Say("half", [("bash", {"command": "touch ran"})]).events("chat")[:4]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    first = Mur(tmp_path_factory.mktemp("driver"))
    with first.stack:
        for name, text in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
            (first.project / name).write_text(text)
        env = {"PATH": f"{Path(COMPONENTIZE).parent}:{first.env['PATH']}", "CHECKOUT": str(REPOSITORY)}
        commands = re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1]
        subprocess.run(["bash", "-ec", commands], cwd=first.project, env=first.env | env, check=True)
    (first.home / "mcp/compiled").mkdir()
    return first.home / "mcp"


@pytest.fixture
def driven(built, mur, model):
    """Makes agents whose model is behind the driver."""
    shutil.copytree(built / "artifacts", mur.home / "mcp/artifacts")
    (mur.home / "mcp/compiled").symlink_to(built / "compiled")
    main = model.entry(secret="env:ACME_API_KEY", **BILLED)
    mur.write("models.yaml", {"models": {"main": main, "spare": model.entry(model="spare")}})

    def agent(config=None, limits=None, **inference):
        return mur.agent(
            artifacts=[{"name": "driver-chat", "runtime": "driver"}],
            inference={"driver": {"artifact": "driver-chat", "config": config}, **inference},
            capabilities={"shell": {"allow": ["bash"]}, "limits": limits},
        )

    return agent


@pytest.fixture
def keyed(driven, mur):
    return mur.serve(env={"ACME_API_KEY": KEY})


def test_the_manuals_agent_works_and_only_the_provider_sees_the_key(keyed, mur, model):
    manifest = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    mur.write("capsules/helper/murmur.yaml", manifest.replace("https://models.example.com/v1", model.url))
    model.script(
        call("write_file", path="made", content="é" * 5000),
        lambda asked: f"I was sent {asked.headers['Authorization']}",
    )
    job = keyed.job("go", agent="helper", cwd=mur.project)
    assert (job["state"], (mur.project / "made").read_text()) == ("done", "é" * 5000)
    assert [asked.headers["Authorization"] for asked in model.requests] == [f"Bearer {KEY}"] * 2
    assert not model.requests[0].headers.get("User-Agent", "").startswith("python-httpx")
    assert job["output"].startswith("I was sent Bearer ")
    assert [event["input_tokens"] for event in trace(job, "inference")] == [100, 100]
    assert files_holding(mur.home / "mcp", KEY) == []


def test_the_gateway_adds_the_header_that_a_driver_declares(keyed, driven, mur, model):
    with next(mur.home.glob("mcp/artifacts/*/*/murmur.yaml")).open("a") as file:
        file.write("upstream_auth: {header: x-api-key, value: 'Key {key}'}\n")
        file.write("models: {scripted: {max_output_tokens: 77, context_window: 9000}}\n")
    model.script("ok")
    job = keyed.job("go", agent=driven())
    assert (model.requests[0].headers["x-api-key"], model.requests[0].body["max_tokens"]) == (
        f"Key {KEY}",
        77,
    )
    assert job["cost_usd"] == pytest.approx(0.11)


@pytest.mark.parametrize(
    ("script", "config", "named"),
    [
        (HALF, None, "closed early"),
        ([*HALF, SILENCE], None, "idle_timeout_secs"),
        ([*HALF, SILENCE], {"path": "/own-format"}, "idle_timeout_secs"),
    ],
)
def test_a_cut_or_silent_stream_is_marked_and_runs_no_call(keyed, driven, mur, model, script, config, named):
    model.script(script, "the rest")
    status = keyed.run("go", agent=driven(config, idle_timeout_secs=0.5), cwd=mur.project)
    job = status["jobs"][0]
    assert (job["stop_reason"], job["output"]) == ("stream_interrupted", f"half\n{TRUNCATION_MARK}")
    assert named in job["settlement"]
    assert job["cost_usd"] > 0
    assert (len(model.requests), list(mur.project.iterdir())) == (1, [])
    if not config:
        assert keyed.resume(status["run_id"])["jobs"][0]["output"] == "the rest"


def test_a_format_of_its_own_is_taken_at_the_drivers_word(keyed, driven, model):
    model.script(Say("whole").events("chat"))
    assert keyed.job("go", agent=driven({"path": "/own-format"}))["output"] == "whole"


def test_what_the_provider_says_of_the_ending_beats_the_driver(keyed, driven, model):
    model.script(Say("long", out_of_tokens=True))
    job = keyed.job("go", agent=driven())
    assert (job["stop_reason"], job["output"]) == ("max_tokens", "long")


@pytest.mark.parametrize("failure", [[SILENCE], Http(503, "", {"Retry-After": "0"}), None])
def test_no_answer_is_tried_again_and_then_falls_back(keyed, driven, model, failure):
    model.script(lambda asked: "spared" if asked.body["model"] == "spare" else failure)
    agent = driven(fallback_chain=["spare"], first_delta_timeout_secs=0.3, idle_timeout_secs=0.3)
    assert keyed.job("go", agent=agent)["output"] == "spared"
    assert [asked.body["model"] for asked in model.requests] == ["scripted"] * 3 + ["spare"]


def test_a_cancel_or_a_deadline_ends_a_driver_that_is_reading(keyed, driven, model):
    model.script([*HALF, SILENCE])
    job = keyed.job("go", agent=driven(limits={"deadline_seconds": 1}))
    assert (job["stop_reason"], job["output"]) == ("stream_interrupted", f"half\n{TRUNCATION_MARK}")
    assert "deadline_seconds is 1" in job["settlement"]
    assert trace(job, "call_deadline")[0]["elapsed_ms"] < 1900
    model.silent.clear()
    run_id = keyed.start("go", agent=driven())
    assert model.silent.wait(30)
    assert keyed.call("mur_job_cancel", run_id=run_id)["stop_reason"] == "cancelled"
