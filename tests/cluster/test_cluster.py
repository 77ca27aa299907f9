"""The same tools, with jobs on a Ray cluster."""

import re
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import Cluster
from tests.support.components import lone_tool, wat_tool
from tests.support.model import BILLED, call
from tests.support.mur import free_port, new_marker, processes_with, trace, until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster() as made:
        yield made


@pytest.fixture
def cluster(shared_cluster, mur):
    for name in {"one", "two"} - set(shared_cluster.nodes):
        shared_cluster.add_node(name)
    mur.configure(executor={"ray": shared_cluster.address})
    mur.env |= shared_cluster.env
    return shared_cluster


def node_of(job):
    return re.search(r"/ray-[^/]+/(\w+)/", job["output"])[1]


def test_jobs_spread_over_both_nodes_under_their_limits_and_records_come_back(cluster, mur):
    server = mur.serve_process()
    run_id = server.run(*["pwd; echo made > file; printenv RAY_AUTH_TOKEN; sleep 0.5"] * 12)["run_id"]
    jobs = server.all_jobs(run_id)
    assert {node_of(job) for job in jobs} == {"one", "two"}
    assert all(len(job["output"].split()) == 1 for job in jobs)
    assert Path(jobs[0]["folder"], "work/file").read_text() == "made\n"
    assert trace(jobs[0])[-1]["event_type"] == "session_end"
    small = mur.shell(resources={"cgroup_memory_bytes": "32MiB"})
    assert server.job("head -c 200M /dev/zero | tail", agent=small)["resource_limit"] == "cgroup_memory_bytes"
    assert server.job("carried", agent=lone_tool(mur, "echo", wat_tool()))["output"] == "carried"
    assert list(cluster.folder.glob("*/mcp/remote/*/parcels/*/guest.wasm"))
    changed = server.job("echo 2 > f", cwd=mur.repository({"f": "1\n"}), isolation="worktree")
    assert "-1\n+2\n" in server.output(changed["run_id"], what="diff")
    (doomed := mur.project / "doomed").mkdir()
    status = server.run(
        "rmdir doomed", {"description": "true", "cwd": str(doomed)}, cwd=mur.project, max_concurrency=1
    )
    assert "does not exist on" in status["jobs"][0]["error"]
    for process in (process for name in cluster.nodes for process in cluster.processes(name)):
        bound = {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
        assert bound <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, process.cmdline()


def test_cancel_deadline_questions_and_the_shared_budget_hold(cluster, mur, model):
    server, marker = mur.serve_process(env={"KEY": "made-up"}), new_marker()
    run_id = server.start(f"echo live; setsid sleep {marker} & wait")
    until(lambda: server.status(run_id)["jobs"][0]["output"], seconds=60)
    assert server.call("mur_job_cancel", run_id=run_id)["stop_reason"] == "cancelled"
    assert not processes_with(marker)
    assert server.job("sleep 600", deadline="1s")["stop_reason"] == "deadline"
    model.install(mur, secret="env:KEY", **BILLED)
    model.script(call("request_input", prompt="?"), lambda asked: asked.last)
    run_id = server.run("go", agent=mur.agent())["run_id"]
    assert server.resume(run_id, message="blue")["jobs"][0]["output"] == "blue"
    assert server.resume(run_id, message="red")["jobs"][0]["output"] == "red"
    assert "blue" in model.requests[-1].text
    model.script(call("bash", command="echo >> f"))
    fleet = mur.fleet(members=["agent", mur.agent("other")], goal="g", limits={"cost_usd": 0.5})
    status = server.fleet(fleet, cwd=mur.project)
    assert status["stop_reason"] == "cost_usd"
    assert status["cost_usd"] in (0.55, 0.66)


@pytest.mark.parametrize("fault", ["killed", "silent"])
def test_a_lost_nodes_jobs_fail_and_resume_only_when_asked(cluster, mur, fault):
    mur.configure(runs={"heartbeat_interval_secs": 1, "heartbeat_stale_after_intervals": 5})
    server, marker = mur.serve_process(), new_marker()
    task = f"echo $MUR_HOME/; echo >> ran; test -e go || sleep {marker}"
    run_id = server.start(task, agent=mur.shell(env={"allow": ["MUR_HOME"]}), cwd=mur.project)
    until(lambda: "turn/heartbeat" in server.output(run_id, what="trace"), seconds=60)
    node = node_of(server.status(run_id)["jobs"][0])
    for process in cluster.processes(node):
        process.kill() if fault == "killed" else process.suspend()
    error = server.wait(run_id)["jobs"][0]["error"]
    cluster.kill(node)
    why = "no frame for 5s" if fault == "silent" else "(its worker died|no frame for 5s)"
    assert re.search(rf"stopped responding — {why} \(last: 20\S+Z · turn/heartbeat\)", error)
    until(lambda: not processes_with(marker))
    assert (mur.project / "ran").read_text() == "\n"
    (mur.project / "go").touch()
    assert server.resume(run_id)["state"] == "done"
    assert (mur.project / "ran").read_text() == "\n\n"


def test_remote_trees_die_with_the_server(cluster, mur):
    server, marker = mur.serve_process(), new_marker()
    run_id = server.start(*[f"env -i setsid sleep {marker} & echo began; wait"] * 4)
    for job in range(4):
        assert server.output(run_id, job=job, offset=0, wait_seconds=45) == "began\n", server.status(run_id)
    until(lambda: len(processes_with(marker)) == 4)
    server.kill()
    until(lambda: not processes_with(marker), seconds=30)


def test_no_cluster_and_a_wrong_token_are_named(cluster, mur):
    assert "E-RAY-001" in mur.serve_process(env={"RAY_AUTH_TOKEN": "wrong"}).job("true")["error"]
    mur.configure(executor={"ray": f"127.0.0.1:{free_port()}"})
    assert "no Ray cluster answers" in mur.serve_process().error(
        "parallel_jobs", jobs=[{"description": "true"}]
    )


def test_order_retries_terminals_and_deadlines_work_on_nodes(cluster, mur):
    server = mur.serve_process()
    flaky = {"name": "a", "description": "echo try >> n; cat n; test $(wc -l < n) = 2"}
    status = server.run(flaky, {"description": "echo $MUR_JOB_INDEX", "after": ["a"]}, retries=1)
    assert [(job.get("attempts"), job["output"]) for job in status["jobs"]] == [
        (2, "try\ntry\n"),
        (1, "1\n"),
    ]
    assert status["jobs"][0]["peak_memory_bytes"] > 0
    assert server.output(status["run_id"], job=0, attempt=1) == "try\n"
    asking = {"description": "echo name?; read name; echo hello $name; sleep 5", "terminal": True}
    run_id = server.start(asking, deadline="4s")
    until(lambda: server.status(run_id)["counts"] == {"running": 1})
    server.call("mur_job_resume", run_id=run_id, job=0, message="Ada", deadline="1m")
    assert "hello Ada" in server.wait(run_id)["jobs"][0]["output"]
    assert server.status(run_id)["state"] == "done"


def test_a_nodes_changes_come_back_to_be_resumed_read_and_applied(cluster, mur):
    server = mur.serve_process()
    run_id = server.job("echo more >> f", cwd=mur.repository({"f": "1\n"}), isolation="copy")["run_id"]
    assert server.resume(run_id, job=0)["state"] == "done"
    assert server.output(run_id, file="f") == "1\nmore\nmore\n"
    assert server.call("mur_job_apply", run_id=run_id)["files"] == ["f"]
    assert (mur.project / "f").read_text() == "1\nmore\nmore\n"


def test_what_needs_one_node_is_refused_at_dispatch(cluster, mur):
    server, first = mur.serve_process(), {"name": "a", "description": "true"}
    assert "different nodes" in server.error("parallel_jobs", jobs=[first | {"ready": "port:80"}])
    jobs = [first, {"description": "true", "after": ["a"]}]
    assert "its own node" in server.error("parallel_jobs", jobs=jobs, cwd=str(mur.project), isolation="copy")
