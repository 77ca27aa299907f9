"""A real model, served by llama.cpp."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from tests.support.mur import free_port, trace, until

pytestmark = pytest.mark.model
# Read now: a server in this process replaces the environment.
CACHE = Path(os.environ.get("MUR_TEST_CACHE", ""))


@pytest.fixture
def llama():
    port = free_port()
    command = [
        CACHE / "llama/bin/llama-server",
        "-m",
        CACHE / "smollm2.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["-t", "1", "-c", "2048", "-np", "1", "--offline", "--no-webui"]
    command += ["--chat-template-file", Path(__file__).with_name("chat.jinja")]
    with subprocess.Popen(command, env={"OMP_NUM_THREADS": "1"}, stderr=subprocess.DEVNULL) as process:
        process.url = f"http://127.0.0.1:{port}"

        def healthy():
            with suppress(httpx2.TransportError):
                return httpx2.get(f"{process.url}/health", trust_env=False).is_success

        try:
            until(healthy, seconds=120)
            yield process
        finally:
            process.kill()


def use(mur, llama, api, tools, servers=None, **inference):
    entry = {
        "provider": "llamacpp",
        "model": "smollm2",
        "base_url": llama.url,
        "api": api,
        "params": {"temperature": 0},
    }
    mur.write("models.yaml", {"models": {"local": entry}})
    rules = [{"pattern": "*", "policy": "deny"}, *({"pattern": tool, "policy": "allow"} for tool in tools)]
    inference |= {"model_ref": "local", "system_prompt": "You are a helpful assistant."}
    grants = {"filesystem": {"read": [str(CACHE)]}} if servers else {}
    return mur.agent(
        inference=inference,
        capabilities=grants,
        entitlements={"tools": rules},
        mcp_servers=servers or {},
        trace={"capture": "content"},
    )


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_it_writes_a_file_through_an_mcp_call(server, mur, llama, api):
    agent = use(mur, llama, api, ["write_file"], max_turns=2, max_tokens=100)
    job = server.job(
        "Use write_file to write the text 'hello' to the file out.txt.", agent=agent, cwd=mur.project
    )
    assert "hello" in (mur.project / "out.txt").read_text().lower(), job
    assert len(trace(job, "inference")) == 2, "it accepted the tool's result"


def test_it_calls_a_tool_of_the_reference_time_server(mur, llama):
    program = CACHE / "time-server/bin/mcp-server-time"
    servers = {"time": {"command": str(program), "args": ["--local-timezone", "UTC"]}}
    agent = use(mur, llama, "chat", ["time__get_current_time"], servers, max_turns=2, max_tokens=100)
    job = mur.serve().job(
        "Use time__get_current_time to find the time in the timezone Asia/Tokyo.", agent=agent
    )
    first = trace(job, "tool_call")[0]
    assert (first["tool_name"], first["status"]) == ("time__get_current_time", "ok")
    assert "+09:00" in first["output"]
    assert len(trace(job, "inference")) == 2, "it accepted the tool's result"


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL])
def test_stopped_mid_reply_it_yields_the_truncation_card(mur, llama, ending):
    server = mur.serve(env={"MUR_LLM_IDLE_TIMEOUT_SECS": "3"})
    run_id = server.start("Write a long story about a lighthouse.", agent=use(mur, llama, "chat", []))
    until(lambda: len(server.status(run_id)["jobs"][0]["output"]) > 20, seconds=120)
    llama.send_signal(ending)
    job = server.wait(run_id)["jobs"][0]
    assert job["output"].endswith("\n[output truncated: the model stopped sending]")
    assert len(job["output"]) > 60
    assert job["settlement"].startswith(
        "⚠ stopped at stream interrupted (1 iterations) — output may be incomplete · "
    )
    assert "MUR_LLM_IDLE_TIMEOUT_SECS" in job["settlement"]
