"""Order, services, retries, terminals and deadlines, in one call."""

import shlex
import socket
import sys

import pytest

from tests.support.mur import Gate, free_port, new_marker, processes_with, until

PYTHON = f"{shlex.quote(sys.executable)} -S"


def job(name, task, *after, **options):
    return {"name": name, "description": task, "after": list(after), **options}


def listener(port):
    program = f'import socket, time; s = socket.create_server(("127.0.0.1", {port})); time.sleep(600)'
    return f"{PYTHON} -c '{program}'"


def connects(port):
    return f"exec 3<>/dev/tcp/127.0.0.1/{port}"


def endings(server, status):
    jobs = server.all_jobs(status["run_id"])
    return {each["name"]: each.get("stop_reason", each["state"]) for each in jobs}


def test_jobs_follow_their_leaders_and_know_who_they_are(server, mur):
    note = "echo $MUR_JOB_INDEX $MUR_JOB_NAME >> order"
    jobs = [job("last", note, "middle", "first"), job("middle", note, "first"), job("first", note)]
    status = server.call("parallel_jobs", jobs=jobs, cwd=str(mur.project), wait_seconds=45)
    assert (mur.project / "order").read_text() == "2 first\n1 middle\n0 last\n"
    assert [each["name"] for each in status["jobs"]] == ["last", "middle", "first"]
    assert 0 < status["jobs"][0]["seconds"] < 45
    (listed,) = server.call("mur_job_status")["runs"]
    assert (listed["description"], listed["cwd"]) == (note, str(mur.project))


def test_a_wait_that_runs_out_gives_the_handle(server):
    handle = server.call("parallel_jobs", jobs=[{"description": "sleep 600"}] * 2, wait_seconds=0.05)
    assert handle["status"] == "dispatched"
    assert handle["follow"].endswith("wait_seconds=45 show=problems")


def test_bad_graphs_are_refused_at_dispatch(server):
    for jobs, expected in [
        (
            [job("a", "true", "b"), job("b", "true", "a"), job("c", "true", "a")],
            "cycle: 'a' after 'b' after 'a'",
        ),
        ([job("a", "true", "a")], "cycle: 'a' after 'a'"),
        ([job("build", "true"), job("b", "true", "biuld")], "did you mean 'build'"),
        ([job("a", "true"), job("a", "true")], "duplicate name"),
        ([job("a\nb", "true")], "not a valid name"),
        ([job("a", "true", ready="port:70000")], "bad ready"),
        ([job("a", "true", ready="5432")], "port:5432"),
        ([job("a", "text", ready="output:x", agent="wordcount")], "ready is for commands"),
        ([job(str(n), "true", *map(str, range(n))) for n in range(640)], "more than 200,000 links"),
    ]:
        assert expected in server.error("parallel_jobs", jobs=jobs)
    assert server.call("mur_job_status")["runs"] == []


def test_a_failure_skips_its_followers_and_one_resume_reruns_just_those(server, mur):
    port, ran = free_port(), "echo $MUR_JOB_NAME >> ran"
    status = server.run(
        job("db", f"{ran}; {listener(port)}", ready=f"port:{port}"),
        job("migrate", f"{ran}; {connects(port)}", "db"),
        job("test", f"{ran}; {connects(port)} && test -e mended", "migrate"),
        job("report", ran, "test"),
        cwd=mur.project,
        max_concurrency=1,
    )
    assert endings(server, status) == {"db": "done", "migrate": "done", "test": "failed", "report": "skipped"}
    assert "'test' failed" in server.all_jobs(status["run_id"])[3]["settlement"]
    assert "failed=true" in server.error("mur_job_resume", run_id=status["run_id"])
    (mur.project / "mended").touch()
    assert server.resume(status["run_id"], failed=True)["counts"] == {"done": 4}
    assert (mur.project / "ran").read_text().split() == ["db", "migrate", "test", "db", "test", "report"]


def test_failed_jobs_can_be_rerun_while_the_rest_go_on(server, mur):
    run_id = server.start(job("a", "test -e go"), job("b", "true", "a"), "sleep 600", cwd=mur.project)
    status = server.status(run_id, wait_seconds=45, until="failure")
    assert (status["state"], status["counts"]["failed"]) == ("running", 1)
    (mur.project / "go").touch()
    assert server.call("mur_job_resume", run_id=run_id, failed=True)["jobs"] == 2
    until(lambda: server.status(run_id)["counts"] == {"done": 2, "running": 1})


def test_services_are_stopped_in_order_with_time_to_tidy(server, mur):
    serve = "trap 'echo $MUR_JOB_NAME >> order; exit 1' TERM; echo up; sleep 600 & wait"
    status = server.run(
        job("db", serve, ready="output:up"),
        job("api", serve, "db", ready="output:up"),
        job("test", "echo test >> order", "api"),
        cwd=mur.project,
    )
    assert status["counts"] == {"done": 3}
    assert (mur.project / "order").read_text().split() == ["test", "api", "db"]


def test_a_service_that_exits_has_failed_whatever_its_code(server):
    status = server.run(job("db", "true", ready="output:up"), job("test", "true", "db"))
    assert endings(server, status) == {"db": "failed", "test": "skipped"}


def test_someone_elses_listener_is_not_readiness(server):
    with socket.create_server(("127.0.0.1", 0)) as other:
        ready = f"port:{other.getsockname()[1]}"
        status = server.run(job("db", "sleep 600", ready=ready), job("test", "true", "db"), deadline="0.6s")
    assert endings(server, status) == {"db": "deadline", "test": "skipped"}


def test_a_service_with_no_followers_runs_on_and_holds_no_slot(mur):
    mur.configure(runs={"max_concurrent_jobs": 1})
    server, marker = mur.serve(), new_marker()
    jobs = [job("dev", f"echo up; sleep {marker}", ready="output:up")]
    status = server.call("parallel_jobs", jobs=jobs, wait_seconds=45)
    assert (status["state"], status["ready"], status["jobs"][0]["ready"]) == ("running", True, True)
    assert server.job("true")["state"] == "done"
    assert processes_with(marker)
    assert server.call("mur_job_cancel", run_id=status["run_id"], job="dev")["stop_reason"] == "cancelled"


def test_a_killed_servers_graph_resumes_with_its_service(server_process, mur):
    ran = "echo $MUR_JOB_NAME >> ran"
    run_id = server_process.start(
        job("build", ran),
        job("db", f"{ran}; echo up; sleep 600", "build", ready="output:up"),
        job("test", f"{ran}; echo began; test -e go || sleep 600", "db"),
        cwd=mur.project,
    )
    assert server_process.output(run_id, job="test", grep="began", wait_seconds=45)
    server_process.kill()
    (mur.project / "go").touch()
    server = mur.serve()
    assert server.resume(run_id)["counts"] == {"done": 3}
    assert (mur.project / "ran").read_text().split() == ["build", "db", "test", "db", "test"]
    assert server.output(run_id, job="test", attempt=1) == "began\n"


def test_fail_fast_stops_the_rest_and_failed_reruns_them(server, mur):
    tasks = [job("slow", "test -e go || sleep 600"), job("bad", "test -e go"), job("queued", "true")]
    status = server.run(
        *tasks, job("next", "true", "bad"), fail_fast=True, max_concurrency=2, cwd=mur.project
    )
    assert endings(server, status) == {
        "slow": "fail_fast",
        "bad": "failed",
        "queued": "fail_fast",
        "next": "skipped",
    }
    (mur.project / "go").touch()
    assert server.resume(status["run_id"], failed=True)["counts"] == {"done": 4}


def test_retries_keep_each_attempts_output_and_a_late_pass_is_flaky(server):
    counting = "echo >> n; echo try $(wc -l < n)"
    status = server.run(f"{counting}; test $(wc -l < n) = 2", f"{counting}; false", "true", retries=2)
    assert "flaky" in server.text
    assert status["flaky_jobs"] == [0]
    run_id = status["run_id"]
    shown = [(each["state"], each.get("attempts"), each.get("flaky")) for each in server.all_jobs(run_id)]
    assert shown == [("done", 2, True), ("failed", 3, None), ("done", 1, None)]
    assert [server.output(run_id, job=1, attempt=n) for n in (1, 2, 3)] == ["try 1\n", "try 2\n", "try 3\n"]
    assert server.call("mur_job_output", run_id=run_id, job=0, attempt=1)["state"] == "failed"
    assert "attempts are 1 to 3" in server.error("mur_job_output", run_id=run_id, job=1, attempt=4)
    server.resume(run_id, job=0)
    assert server.output(run_id, job=0, attempt=2) == "try 2\n"


def test_an_agent_is_given_the_results_of_the_jobs_it_follows(server, mur, model):
    model.script("read")
    run_id = server.run(
        job("count", "echo >> n; echo $(wc -l < n) files"), job("sum", "Sum up", "count", agent=mur.agent())
    )["run_id"]
    assert "job 0 (count): ✓ done\n```\n1 files\n```" in model.requests[0].task
    server.resume(run_id, job="count")
    server.resume(run_id, job="sum")
    assert "2 files" in model.requests[1].last


def test_a_line_is_typed_into_a_terminal_from_any_server(server, mur):
    run_id = server.start(job("ask", "test -t 0 && read -p name? name; echo hello $name", terminal=True))
    assert server.output(run_id, grep="name?", wait_seconds=45)
    assert "at most 1000 bytes" in server.error("mur_job_resume", run_id=run_id, job=0, message="x" * 1001)
    mur.cli("resume", run_id, "--job", "0", "--message", "Ada")
    assert server.wait(run_id)["jobs"][0]["output"].endswith("hello Ada\n")
    plain = server.start("echo up; sleep 600")
    server.output(plain, wait_seconds=45, offset=0)
    assert "terminal: true" in server.error("mur_job_resume", run_id=plain, job=0, message="x")
    later = server.start(job("first", "sleep 600"), job("ask", "read name", terminal=True, after=["first"]))
    assert "has not started" in server.error("mur_job_resume", run_id=later, job="ask", message="x")


def test_a_deadline_extends_one_running_job(server, mur):
    gate = Gate(mur.project)
    run_id = server.start(gate.command, "sleep 600", deadline="2s", cwd=mur.project)
    with gate.reached():
        server.call("mur_job_resume", run_id=run_id, job=0, deadline="1m")
        until(lambda: "stopped" in server.status(run_id)["counts"])
    assert [each["state"] for each in server.wait(run_id)["jobs"]] == ["stopped", "done"]


@pytest.mark.needs("cgroup")
def test_memory_may_raise_a_default_but_not_a_declared_bound_or_the_ceiling(server, mur):
    mur.configure(host={"memory_ceiling_bytes": "6GiB"})
    hungry = "head -c 60M /dev/zero | tail > /dev/null"
    assert server.job(hungry, memory="32M")["resource_limit"] == "cgroup_memory_bytes"
    roomy = server.job(hungry, memory="5GiB")
    assert roomy["state"] == "done"
    assert roomy["peak_memory_bytes"] > 60_000_000
    assert roomy["cpu_seconds"] > 0
    one, small = [{"description": "true"}], mur.shell(resources={"cgroup_memory_bytes": "64MiB"})
    assert "above the ceiling" in server.error("parallel_jobs", jobs=one, memory="7GiB")
    assert server.error("parallel_jobs", jobs=one, agent=small, memory="1GiB").startswith("not authorized:")
    assert server.job("true", agent=small, memory="32MiB")["state"] == "done"
    assert "add a unit" in server.error("parallel_jobs", jobs=one, memory=512)


def test_with_private_ports_each_service_shares_a_loopback_with_its_followers_alone(server, mur):
    if not server.raw("parallel_jobs", {"jobs": [job("a", "true")], "ports": "private"}).structured_content:
        pytest.skip("this host has no network namespaces")
    port, gate = free_port(), Gate(mur.project)
    services = [job(name, listener(port), ready=f"port:{port}") for name in ("one", "two")]
    followers = [job("a", f"{connects(port)}; {gate.command}", "one"), job("b", connects(port), "two")]
    run_id = server.start(*services, *followers, cwd=mur.project, ports="private")
    with gate.reached():
        url = until(lambda: server.all_jobs(run_id)[0].get("url"))
        socket.create_connection(("127.0.0.1", int(url.strip("/").rpartition(":")[2]))).close()
        assert server.job(connects(port), ports="private")["state"] == "failed"
    assert server.wait(run_id)["counts"] == {"done": 4}


def test_a_message_for_a_command_that_has_ended_is_refused_and_runs_nothing(server, mur):
    once = {"description": "echo ran >> count", "terminal": True}
    alone = server.run(once, cwd=mur.project)["run_id"]
    beside = server.start(once, "sleep 600", cwd=mur.project)
    until(lambda: "done" in server.status(beside)["counts"])
    for run_id, options in ((alone, {}), (alone, {"job": 0}), (beside, {"job": 0})):
        assert "nothing was run" in server.error("mur_job_resume", run_id=run_id, message="y", **options)
    assert (mur.project / "count").read_text() == "ran\n" * 2
    server.resume(alone, job=0)
    assert (mur.project / "count").read_text() == "ran\n" * 3
