"""A real component from componentize-py, as a tool, a script and a hook."""

import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.components import COMPONENTIZE, build_python_guest, lone_tool, place, wat_tool
from tests.support.model import Http, call
from tests.support.mur import REPOSITORY, Mur, bootstrap_log, trace, until

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    component, first = build_python_guest(folder), Mur(folder)
    with first.stack:
        first.cli("run", lone_tool(first, "t", component), "--task", "result = 1")
    return component, first.home / "mcp/compiled"


@pytest.fixture
def guest(built, mur):
    (mur.home / "mcp").mkdir()
    (mur.home / "mcp/compiled").symlink_to(built[1])
    return built[0]


def test_a_guest_sees_only_its_folder_and_granted_variables(mur, guest):
    (mur.project / "in").mkdir()
    (mur.project / "in/f").write_text("inside")
    (mur.project / "secret").write_text("outside")
    (mur.project / "in/link").symlink_to("../secret")
    grants = {"filesystem": {"scope": "in", "read_only": True}, "env": {"allow": ["SHOWN"]}}
    tool, server = (
        place(mur, "capsules/t", guest, runtime="tool", capabilities=grants),
        mur.serve(env={"SHOWN": "1", "HIDDEN": "2"}),
    )

    def answer(expression):
        return server.job(f"result = {expression}", agent=tool, cwd=mur.project)["output"]

    assert (answer("Path('f').read_text()"), answer("dict(os.environ)")) == ("inside", "{'SHOWN': '1'}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reads = [f"Path('{path}').read_text()" for path in ("../secret", "link", mur.project / "secret")]
        for escape in (*reads, "Path('new').touch()", f"socket.socket().connect({listener.getsockname()})"):
            assert re.match("(Permission|FileNotFound)Error", answer(escape)), escape


def test_a_deadline_or_a_cancel_stops_a_guest_that_waits(server, mur, guest):
    tool = lone_tool(mur, "t", guest, deadline_seconds=1)
    assert server.job("time.sleep(0.1); result = 'woke'", agent=tool)["output"] == "woke"
    for waits in ("time.sleep(600)", "ask('anyone?')"):
        run_id = server.start(waits, agent=tool)
        job = until(
            lambda run_id=run_id: (job := server.status(run_id)["jobs"][0])["state"] == "failed" and job
        )
        (event,) = trace(job, "call_deadline")
        assert "deadline_seconds is 1," in job["error"]
        assert 1000 <= event["elapsed_ms"] < 1900
    run_id = server.start(
        "Path('up').touch(); time.sleep(600)", agent=lone_tool(mur, "u", guest), cwd=mur.project
    )
    until((mur.project / "up").exists)
    assert server.call("mur_job_cancel", run_id=run_id)["stop_reason"] == "cancelled"
    run_id = server.run("result = ask('colour?')", agent="u")["run_id"]
    assert server.resume(run_id, message="blue")["jobs"][0]["output"] == "blue"


def test_catching_memory_error_does_not_hide_the_limit(server, mur, guest):
    job = server.job("bytearray(100 << 20)", agent=lone_tool(mur, "t", guest, memory_bytes="32MiB"))
    assert "memory_bytes is 33554432" in job["error"]


def test_a_script_invokes_only_declared_tools_and_leaves_a_shared_folder_clean(server, mur, guest):
    place(mur, "capsules/s/echo", wat_tool(), runtime="tool")
    script = place(mur, "capsules/s", guest, artifacts=[{"name": "echo", "source": "echo"}])
    job = server.job("result = invoke('echo', 'hé').data", agent=script)
    assert job["output"] == "hé"
    assert trace(job, "tool_call")[0]["tool_name"] == "echo"
    assert (
        "not authorized: tool 'wordcount' is not declared"
        in server.job("invoke('wordcount', 'x')", agent=script)["output"]
    )
    tasks = [f"Path('f{n}').touch(); result = {n}" for n in range(3)]
    assert [job["output"] for job in server.run(*tasks, agent=script, cwd=mur.project)["jobs"]] == [
        "0",
        "1",
        "2",
    ]
    assert sorted(path.name for path in mur.project.iterdir()) == ["f0", "f1", "f2"]
    (mur.project / "task.md").write_text("mine")
    assert "has a task.md" in server.job("1", agent=script, cwd=mur.project)["error"]
    assert (mur.project / "task.md").read_text() == "mine"


def test_a_script_sends_a_secret_that_it_cannot_read(mur, model, guest):
    received = []
    model.pages["/v1/me"] = lambda headers: received.append(headers["key"]) or f"you are {headers['key']}"
    secret = {"env": "ACME_KEY", "url": model.url, "url_env": "ACME_URL"}
    script = place(mur, "capsules/s", guest, capabilities={"secrets": [secret]})
    code = "k = os.environ['ACME_KEY']; result = get(os.environ['ACME_URL'] + '/me', key=k).replace(k, 'X')"
    job = mur.serve(env={"ACME_KEY": "made-up-for-this-test"}).job(code, agent=script)
    assert (job["output"], received) == ('200 "you are X"', ["made-up-for-this-test"])


def test_a_hook_reaches_only_the_hosts_of_its_own_entry(mur, model, guest):
    model.script("done")
    model.pages["/v1/ping"], origin = "pong", model.url.split("/")[2]
    place(mur, "capsules/agent/h", guest, runtime="hook", binding="on-stage")
    server = mur.serve(env={"HOOK_CODE": f"print(get('{model.url}/ping'), flush=True)"})
    closed = {"env": {"allow": ["HOOK_CODE"]}}
    granted = closed | {"network": {"allow": [origin]}}
    for own, printed, denied in ((granted, '200 "pong"', None), (closed, "403 ", [origin])):
        entry = {"name": "h", "runtime": "hook", "source": "h", "capabilities": own}
        job = server.job("go", agent=mur.agent(capabilities=granted, artifacts=[entry]))
        assert printed in Path(job["folder"], "logs/hook-h.log").read_text()
        assert job.get("denied_hosts") == denied


def hooked(mur, guest, code, **limits):
    place(mur, "capsules/agent/h", guest, runtime="hook")
    grants = {"env": {"allow": ["HOOK_CODE"]}}
    entry = {"name": "h", "runtime": "hook", "source": "h"} | (
        {"capabilities": grants | {"limits": limits}} if code else {}
    )
    mur.agent(capabilities={"shell": {"allow": ["bash"]}, **grants}, artifacts=[entry])
    return mur.serve(env={"HOOK_CODE": code or "raise SystemExit"})


def test_a_hook_hears_every_event_and_starts_with_no_grants(mur, model, guest):
    model.script(call("bash", command="echo hi"), "done")
    job = hooked(mur, guest, None).job("go", agent="agent")
    lines = Path(job["folder"], "logs/hook-h.log").read_text().splitlines()
    events = "stage session_start task_start inference shell tool_call inference task_end session_end"
    assert [line.split()[0] for line in lines] == [f"on_{name}" for name in events.split()]
    assert all(line.endswith(" {}") for line in lines)
    assert "stdout='hi\\n'" in lines[4]


def test_a_failing_hook_is_logged_and_the_job_goes_on(mur, model, guest):
    model.script("done")
    code = "if name == 'on_stage': time.sleep(600)\nif name == 'on_task_end': 1 / 0"
    server = hooked(mur, guest, code, deadline_seconds=1.5, memory_bytes=1)
    job = server.job("go", agent="agent")
    assert job["state"] == "done"
    assert "W-SEC-006" in server.handle["warnings"][-1]
    assert [event["event"] for event in trace(job, "hook_dispatch_error")] == ["on-stage", "on-task-end"]
    assert "deadline_seconds is 1.5" in bootstrap_log(job)
    assert "ZeroDivisionError" in bootstrap_log(job)


def test_a_hook_can_replace_the_context(mur, model, guest):
    model.script(call("bash", command="true"), Http(400, "prompt is too long"), lambda asked: asked.last)
    code = (
        "if name == 'on_compaction': result = hook.HookOutput_ReplaceContext([hook.Message('user', 'short')])"
    )
    assert hooked(mur, guest, code).job("go", agent="agent")["output"] == "short"


def test_a_hook_can_reopen_a_task(mur, model, guest):
    model.script("first try", Http(400))
    code = (
        "if name == 'on_task_end' and event.exit_status == 'ok': result = hook.HookOutput_ReopenTask('again')"
    )
    hooked(mur, guest, code).job("go", agent="agent")
    assert [asked.last for asked in model.requests[:2]] == ["go", "again"]


def test_the_manuals_page_takes_a_python_function_to_an_mcp_tool(server, mur):
    page = (REPOSITORY / "docs/python-tool.md").read_text()
    for name, text in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (mur.project / name).write_text(text)
    commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    env = mur.env | {"PATH": f"{Path(COMPONENTIZE).parent}:{mur.env['PATH']}", "CHECKOUT": str(REPOSITORY)}
    subprocess.run(["bash", "-ec", commands], cwd=mur.project, env=env, check=True)
    status = server.call("capsule_slugify", text="Crème Brûlée, à la carte!", wait_seconds=45)
    assert status["jobs"][0]["output"] == "creme-brulee-a-la-carte"
