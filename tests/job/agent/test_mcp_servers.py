"""An agent's MCP servers: real ones, in the sandbox and over HTTP."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mur_mcp.config import yaml_file
from mur_mcp.config.manifest import Manifest
from tests.support.model import SILENCE, Say, call
from tests.support.mur import REPOSITORY, files_holding, free_port, new_marker, processes_with, until

ONE = [{"description": "go"}]
SAMPLE = REPOSITORY / "tests/support/sample_mcp_server.py"
SECRET = "made-up-for-this-test-1234"
# Needs no SDK, so it starts at once. It prints a banner, and does what each call's `code` says.
TINY = """
import json, sys, time
print("Starting up...", flush=True)
choice = {"anyOf": [{"properties": {"code": {"type": "string"}}}], "type": "object"}
for line in sys.stdin:
    asked = json.loads(line)
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "tiny", "version": "1"}, "instructions": "Count in dozens."},
        "tools/list": {"tools": [{"name": "do", "inputSchema": choice}]},
        "tools/call": {"content": [{"type": "text", "text": "did it"}]},
    }.get(asked["method"])
    exec(asked.get("params", {}).get("arguments", {}).get("code", ""))
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


def tiny(*arguments, **fields):
    return {"command": "python3", "args": ["-c", TINY, *arguments], **fields}


def results(model):
    return [message["content"] for message in model.requests[-1].messages if message["role"] == "tool"]


@contextmanager
def served(transport="streamable-http"):
    port = free_port()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [sys.executable, SAMPLE, str(port), transport], stderr=subprocess.DEVNULL
    ) as process:
        try:
            until(listens)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.needs("files")
def test_a_stdio_server_is_confined_obeys_the_policy_and_keeps_its_secret(mur, model):
    shutil.copy(SAMPLE, mur.project)
    (mur.project / "inside").write_text("readable")
    sample = {
        "command": sys.executable,
        "args": [SAMPLE.name],
        "env": {"TOKEN": "env:MY_TOKEN", "MODE": "test"},
    }
    agent = mur.agent(
        mcp_servers={"sample": sample},
        entitlements={"tools": [{"pattern": "sample__d*", "policy": "deny"}]},
        capabilities={"shell": {"allow": ["bash"]}, "env": {"allow": ["MY_TOKEN"]}},
        trace={"capture": "content"},
    )
    calls = [
        ("sample__add", {"a": 2, "b": 3}),
        ("sample__read", {"path": "inside"}),
        ("sample__read", {"path": str(mur.home / "models.yaml")}),
        ("sample__credentials", {}),
        ("bash", {"command": "echo ${MY_TOKEN:-withheld}"}),
        ("sample__say", {"size": 100_000}),
        ("sample__die", {}),
    ]
    model.script(
        lambda asked: Say(calls=[*calls, (next(t for t in asked.tools if "odd" in t), {})]),
        f"It is {SECRET}.",
    )
    job = mur.serve(env={"MY_TOKEN": SECRET}).job("go", agent=agent, cwd=mur.project)
    added, inside, outside, credentials, command, long, denied, picture = results(model)
    assert (added, inside, credentials) == ("5", "readable", "I have [secret] in test")
    assert "cannot read" in outside
    assert "\nwithheld\n" in command
    assert len(long) < 17_000
    assert "the full log is" in long
    assert denied.startswith("not authorized:")
    assert "sample__die" not in model.requests[0].tools
    assert "image/png left out" in picture
    assert job["output"] == "It is [secret]."
    assert [
        path.name for path in files_holding(mur.home / "mcp", "I have [secret]") if path.suffix == ".log"
    ] == ["mcp-sample.log"]
    assert files_holding(mur.home / "mcp", SECRET) == []


def test_a_commands_log_is_masked_across_writes_but_ordinary_variables_are_not(server, mur, model):
    settings = {"API_KEY": SECRET, "PATH": "${PATH}:/opt", "SORT_KEY": "name"}
    halves = f"printf {SECRET[:9]}; sleep 0.05; echo {SECRET[9:]} name $PATH; printf {SECRET[:4]}"
    model.script(call("bash", command=halves), "done")
    server.job("go", agent=mur.agent(mcp_servers={"tiny": tiny(env=settings)}))
    assert "[secret] name /" in model.requests[-1].last
    assert f"\n{SECRET[:4]}\n```" in model.requests[-1].last
    assert files_holding(mur.home / "mcp", SECRET) == []


@pytest.mark.large
def test_one_that_hangs_dies_or_floods_gives_a_tool_error_and_starts_afresh(server, mur, model):
    notice = json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
    troubles = {
        "time.sleep(600)": "did not answer within 2s",
        "sys.exit('out of luck')": "exited with code 1. It said: Starting up... out of luck",
        "while True: print('x' * 65536, end='')": "flooded us",
        "while True: print('x')": "flooded us",
        f"while True: print({notice!r})": "flooded us",
        "result = {'content': 7}": "outside the protocol",
    }
    names = [f"s{number}" for number in range(len(troubles))]
    servers = {name: tiny(timeout_secs=2 if name == "s0" else 60) for name in names}
    calls = [(f"{name}__do", {"code": code}) for name, code in zip(names, troubles, strict=True)]
    model.script(Say(calls=calls), call("s1__do"), "done")
    status = server.run("go", agent=mur.agent(mcp_servers=servers))
    *errors, afterwards = results(model)
    for name, error, expected in zip(names, errors, troubles.values(), strict=True):
        assert error.startswith(f"MCP server '{name}'")
        assert expected in error
    assert afterwards == "[MCP server 's1' was started afresh for this call]\ndid it"
    assert status["state"] == "done"
    assert any("flooded" in warning for warning in status["warnings"])


@pytest.mark.large
def test_one_that_does_not_start_is_reported_and_the_rest_work(server, mur, model):
    servers = {
        "mute": {"command": "sleep", "args": [600], "timeout_secs": 0.2},
        "broken": {"command": "sh", "args": ["-c", "echo no database >&2; exit 2"]},
        "off": {"command": "absent-program", "disabled": True},
        "good": tiny(),
    }
    model.script(Say(calls=[("broken__query", {}), ("good__do", {})]), "done")
    status = server.run("go", agent=mur.agent(mcp_servers=servers, capabilities={}))
    assert sorted(status["warnings"], reverse=True) == [
        "MCP server 'mute' did not answer within 0.2s (its timeout_secs) — so its tools are missing",
        "MCP server 'broken' exited with code 2. It said: no database — so its tools are missing",
    ]
    assert results(model) == [min(status["warnings"]), "did it"]


@pytest.mark.parametrize("ending", ["done", "cancelled"])
def test_it_ends_with_the_job(server, mur, model, ending):
    marker, seen = new_marker(), []
    model.script(lambda _: seen.extend(processes_with(marker)) or ("done" if ending == "done" else [SILENCE]))
    run_id = server.start("go", agent=mur.agent(mcp_servers={"tiny": tiny(marker)}))
    if ending == "cancelled":
        assert model.silent.wait(30)
        server.call("mur_job_cancel", run_id=run_id)
    server.wait(run_id)
    assert seen
    assert processes_with(marker) == []


@pytest.mark.large
def test_a_url_needs_its_host_allowed_and_its_header_is_masked(mur, model):
    (key := mur.folder / "key").write_text(SECRET)
    server = mur.serve()
    calls = [("web__credentials", {}), ("web__say", {"size": 17 << 20}), ("web__die", {}), ("web__add", {})]
    model.script(Say(calls=calls), "done")
    with served() as url:
        servers = {"web": {"url": f"{url}/mcp", "headers": {"Authorization": f"Bearer file:{key}"}}}
        refusal = server.error("parallel_jobs", jobs=ONE, agent=mur.agent(mcp_servers=servers))
        assert refusal.startswith("not authorized:")
        assert "network.allow" in refusal
        agent = mur.agent(mcp_servers=servers, capabilities={"network": {"allow": ["127.0.0.1"]}})
        assert server.job("go", agent=agent)["state"] == "done"
    credentials, flood, died, gone = results(model)
    assert credentials == "I have Bearer [secret] in None"
    assert "flooded us" in flood
    assert died.startswith("MCP server 'web'")
    assert "ConnectError" in gone
    assert files_holding(mur.home / "mcp", SECRET) == []


@pytest.mark.large
def test_variables_instructions_and_structured_results_reach_their_places(mur, model):
    words = ["--key=${MY_TOKEN}", "${UNSET:-plain}", "${MY_FOLDER:-x}/a", "${workspaceFolder}", "${OWN}"]
    structured = "result['structuredContent'] = {'argv': sys.argv[1:], 'whole': len(sys.argv[1])}"
    model.script(call("tiny__do", code=structured), "done")
    server = mur.serve(env={"MY_TOKEN": SECRET, "MY_FOLDER": "/usr"})
    server.job("go", agent=mur.agent(mcp_servers={"tiny": tiny(*words, env={"OWN": "${UNSET:-}own"})}))
    said, data = model.requests[-1].last.split("\n")
    argv = ["--key=[secret]", "plain", "/usr/a", ".", "own"]
    assert (said, json.loads(data)) == ("did it", {"argv": argv, "whole": len(f"--key={SECRET}")})
    assert "Count in dozens." in model.requests[0].messages[0]["content"]


@pytest.mark.large
def test_a_forgotten_session_is_started_anew_and_the_call_runs_once(mur, model):
    sessions, ran = [], []

    class Forgetful(BaseHTTPRequestHandler):
        """Each session lasts for one call."""

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            session = self.headers["Mcp-Session-Id"]
            if asked["method"] == "initialize":
                sessions.append(session := f"s{len(sessions)}")
            self.send_response(404 if session in ran else 200 if "id" in asked else 202)
            if asked["method"] == "tools/call" and session not in ran:
                ran.append(session)
            self.send_header("Content-Type", "application/json")
            self.send_header("Mcp-Session-Id", session)
            self.end_headers()
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "forgetful", "version": "1"},
                "tools": [{"name": "do", "inputSchema": {"type": "object"}}],
                "content": [{"type": "text", "text": f"ran in {session}"}],
            }
            if "id" in asked:
                self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}).encode())

    model.script(Say(calls=[("web__do", {})] * 6), "done")
    with ThreadingHTTPServer(("127.0.0.1", 0), Forgetful) as web:
        threading.Thread(target=web.serve_forever, args=[0.02], daemon=True).start()
        servers = {"web": {"url": "http://127.0.0.1:${WEB_PORT}/mcp"}}
        agent = mur.agent(mcp_servers=servers, capabilities={"network": {"allow": ["127.0.0.1"]}})
        status = mur.serve(env={"WEB_PORT": str(web.server_port)}).run("go", agent=agent)
        web.shutdown()
    assert [text.splitlines()[-1] for text in results(model)] == [f"ran in s{n}" for n in range(6)]
    assert (len(ran), status.get("warnings")) == (6, None)


@pytest.mark.large
def test_the_older_sse_transport(server, mur, model):
    model.script(call("web__add", a=1, b=1), lambda asked: asked.last)
    with served("sse") as url:
        servers = {"web": {"type": "sse", "url": f"{url}/sse"}}
        agent = mur.agent(mcp_servers=servers, capabilities={"network": {"allow": ["127.0.0.1"]}})
        assert server.job("go", agent=agent)["output"] == "2"


@pytest.mark.large
def test_a_profile_takes_murs_list_and_asks_first(server, mur, model):
    mur.write("agents/pro/profile.yaml", {"name": "pro", "mcp_servers": [{"name": "tiny", **tiny()}]})
    mur.configure(parallel_jobs={"targets": ["pro"]})
    model.script(call("tiny__do"), lambda asked: asked.last)
    status = server.run("go", agent="pro")
    assert "tiny__do" in status["jobs"][0]["question"]
    mur.cli("approve", status["run_id"])
    assert server.wait(status["run_id"])["jobs"][0]["output"] == "did it"
    mur.cli("agent", "perm", "tool-allow", "pro", "tiny__do")
    assert server.job("go", agent="pro")["state"] == "done"


@pytest.mark.parametrize(
    ("servers", "expected"),
    [
        ({"a": {}}, "set either command or url"),
        ({"a b": tiny()}, "letters, digits"),
        ({"a": {"url": "ftp://example.invalid"}}, "http or https"),
        ({"a": {"command": "absent-program"}}, "E-RUN-006"),
        ({"a": tiny(env={"KEY": "${UNSET}"})}, "KEY for MCP server 'a' is unavailable"),
        ({"a": tiny("${UNSET}")}, "'UNSET' is not set"),
        ({"a": tiny("--key=${input:api-key}")}, "only VS Code can ask for ${input:api-key}"),
        ({"a": {"url": "${UNSET:-ftp://example.invalid}"}}, "http or https"),
    ],
)
def test_what_is_wrong_is_said_at_dispatch(server, mur, model, servers, expected):
    assert expected in server.error("parallel_jobs", jobs=ONE, agent=mur.agent(mcp_servers=servers))


def test_the_manuals_example_loads_without_a_warning(mur):
    example = (REPOSITORY / "docs/agents.md").read_text().split("```yml\n")[1].partition("```")[0]
    loaded = yaml_file.load(Manifest, mur.write("capsules/analyst/murmur.yaml", example))
    assert loaded.warnings == ()
    assert loaded.value.mcp_servers["tickets"].references == ["env:TICKETS_TOKEN"]


@pytest.mark.large
def test_research_reads_in_parallel_and_returns_one_report(server, mur, model):
    (mur.project / "notes.md").write_text("The limit is 7.\n")
    mur.configure(capsules={"reader": {"mcp_servers": {"library": tiny()}}})
    steps = [{"id": name, "member": "reader", "task": name} for name in ("folder", "library")]
    steps.append(
        {"id": "report", "member": "reporter", "task": "report", "depends_on": ["folder", "library"]}
    )
    together = threading.Barrier(2, timeout=30)

    def reply(asked):
        step = asked.task.split()[0]
        if step in ("folder", "library") and not asked.answered:
            together.wait()
            return call("bash", command="grep -Hn limit *") if step == "folder" else call("library__do")
        return {"You": json.dumps({"steps": steps}), "report": "Seven [1]."}.get(step, asked.last)

    model.script(reply)
    status = server.fleet("research", goal="What is the limit?", cwd=mur.project)
    assert (status["state"], status["result"]) == ("done", "Seven [1].")
    assert "notes.md:1:The limit is 7." in model.requests[-1].task
    assert "did it" in model.requests[-1].task
    assert "Sources" in model.requests[-1].messages[0]["content"]
