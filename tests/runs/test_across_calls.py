"""Following another run's jobs and services, restarting a service, and typing from another process."""

import re
import socket
from functools import partial

import pytest

from mur_mcp.config.home import Home
from mur_mcp.config.limits import Limits
from mur_mcp.errors import MurError
from mur_mcp.runs.supervisor import open_supervisor
from tests.runs.test_workflows import PYTHON, connects, job, listener
from tests.support.model import BILLED
from tests.support.mur import Gate, free_port, until


class Person:
    """A second owner on the store, as the page's server is."""

    def __init__(self, mur):
        self._portal = mur.portal
        opening = mur.portal.wrap_async_context_manager(open_supervisor(Home(mur.home), "cli"))
        self.supervisor = mur.stack.enter_context(opening)

    def resume(self, run_id, job=None, message=None, limits=None, **options):
        call = partial(self.supervisor.resume, run_id, job, message, limits or Limits(), **options)
        return self._portal.call(call)

    def cancel(self, *arguments):
        return self._portal.call(self.supervisor.cancel, *arguments)

    def do(self, verb, *arguments, **options):
        return self._portal.call(partial(getattr(self.supervisor, verb), *arguments, **options))

    def why_no_resume(self, run_id, job=None, failed=False):
        def ask(store):
            run = store.run(run_id)
            return self.supervisor.why_no_resume(run, job and store.job(run, job), failed)

        return self.read(ask)

    def read(self, function):
        return self._portal.call(lambda: function(self.supervisor.store))


@pytest.fixture
def person(server, mur):
    return Person(mur)


def states(server, run_id):
    return [each.get("stop_reason", each["state"]) for each in server.all_jobs(run_id)]


def test_a_later_call_follows_a_job_and_is_skipped_if_that_fails(server, mur):
    gate = Gate(mur.project)
    jobs = [job("build", f"{gate.command}; echo built > f"), job("lint", "false")]
    first = server.start(*jobs, cwd=mur.project)
    jobs = [job("a", "cat f", f"{first}/build"), job("b", "true", f"{first}/1"), job("c", "true", "b")]
    second = server.start(*jobs, cwd=mur.project)
    with gate.reached():
        until(lambda: states(server, second) == ["queued", "skipped", "skipped"])
    server.wait(second)
    assert server.output(second, job="a") == "built\n"
    assert f"{first}/1 failed" in server.all_jobs(second)[2]["settlement"]
    for name, said in ((f"{first}/biuld", "did you mean 'build'"), ("none/build", "no run recorded")):
        assert said in server.error("parallel_jobs", jobs=[job("x", "true", name)])


def test_a_copy_starts_from_the_changes_of_another_runs_job(server, mur):
    options = {"cwd": mur.project, "isolation": "copy"}
    first = server.run(job("edit", "echo new > f"), **options)["run_id"]
    assert server.job(job("test", "cat f", f"{first}/edit"), **options)["output"] == "new\n"


def test_another_servers_follower_keeps_a_service_until_it_has_ended(server, mur):
    own, other, port = Gate(mur.project, "own"), Gate(mur.project, "other"), free_port()
    jobs = [job("db", listener(port), ready=f"port:{port}"), job("test", own.command, "db")]
    first, second_server = server.start(*jobs, cwd=mur.project), mur.serve()
    second = second_server.start(
        job("t", f"{other.command}; {connects(port)}", f"{first}/db"), cwd=mur.project
    )
    with other.reached():
        own.open()
        assert server.status(first, wait_seconds=45)["ready"]
    assert second_server.wait(second)["state"] == "done"
    until(lambda: server.status(first)["state"] == "done")
    assert server.job(job("late", "true", f"{first}/db"))["stop_reason"] == "skipped"


def test_a_private_service_is_reached_from_any_server_and_restarts_at_its_url(server, mur, person):
    port = free_port()
    jobs = [job("web", f"echo >> starts; {listener(port)}", ready=f"port:{port}")]
    try:
        first = server.start(*jobs, cwd=mur.project, ports="private")
    except AssertionError:
        pytest.skip("this host has no private ports")
    url = server.status(first, wait_seconds=45)["jobs"][0]["url"]
    assert server.job(connects(port))["state"] == "failed"
    for caller in (server, mur.serve()):
        status = caller.run(job("a", connects(port), f"{first}/web"), job("b", connects(port), "a"))
        assert status["counts"] == {"done": 2}
    person.resume(first, "web", restart=True)
    (again,) = server.status(first, wait_seconds=45)["jobs"]
    assert (again["attempts"], again["ready"], again["url"]) == (2, True, url)
    assert (mur.project / "starts").read_text() == "\n\n"
    socket.create_connection(("127.0.0.1", int(re.findall(r"\d+", url)[-1]))).close()


def test_a_restart_spares_running_followers_and_is_only_for_services(server, mur, person):
    gate = Gate(mur.project)
    jobs = [job("db", "echo >> starts; echo up; sleep 600", ready="output:up"), job("t", gate.command, "db")]
    run_id = server.start(*jobs, cwd=mur.project)
    with gate.reached():
        with pytest.raises(MurError, match="is for a service"):
            person.resume(run_id, "t", restart=True)
        person.resume(run_id, "db", restart=True, attempt=1)
        with pytest.raises(MurError, match="is at attempt 2, not 1"):
            person.resume(run_id, "db", restart=True, attempt=1)
        until(lambda: (mur.project / "starts").read_text() == "\n\n")
    assert server.wait(run_id)["counts"] == {"done": 2}


def test_an_isolated_job_is_told_of_a_service_that_runs_the_original(server, mur):
    def warned(**options):
        status = server.run("true", cwd=mur.project, **options)
        return any("ports: private" in text for text in status.get("warnings", ()))

    assert not warned(isolation="copy")
    run_id = server.start(job("dev", "echo up; sleep 600", ready="output:up"), cwd=mur.project)
    server.status(run_id, wait_seconds=45)
    assert warned(isolation="copy")
    assert not warned()
    assert not warned(isolation="copy", agent="offline")
    server.call("mur_job_cancel", run_id=run_id)
    assert not warned(isolation="copy")


def test_a_wait_ends_when_a_service_listens_on_another_port(server):
    real, expected = free_port(), free_port()
    run_id = server.start(job("web", listener(real), ready=f"port:{expected}"))
    assert str(real) in server.status(run_id, wait_seconds=45)["jobs"][0]["wrong_port"]


def test_a_line_from_another_process_is_answered_and_never_stored(server, mur, person):
    program = "import getpass; print(len(getpass.getpass())); print(input().upper()); input()"
    run_id = server.start({"description": f"{PYTHON} -c '{program}'", "terminal": True})
    server.output(run_id, grep="Password", wait_seconds=45)
    assert "14" in person.resume(run_id, message="hunter2-canary", wait=45)["answer"]
    assert "ECHOED-CANARY" in person.resume(run_id, message="echoed-canary", wait=45)["answer"]
    stored = b"".join(file.read_bytes() for file in mur.home.glob("mcp/store.*"))
    assert run_id.encode() in stored
    assert b"canary" not in stored.lower()


def test_an_action_on_an_attempt_that_is_no_longer_the_latest_is_refused(server, mur, person):
    task = {"description": "echo >> ran; test -e first || exec touch first; read line", "terminal": True}
    run_id = server.run(task, cwd=mur.project)["run_id"]
    server.call("mur_job_resume", run_id=run_id, job=0)
    until(lambda: (mur.project / "ran").read_text() == "\n\n")
    for stale in (partial(person.cancel, run_id, 0, 1), partial(person.resume, run_id, 0, "y", attempt=1)):
        with pytest.raises(MurError, match="is at attempt 2, not 1"):
            stale()
    person.resume(run_id, 0, "y", attempt=2)
    assert server.wait(run_id)["state"] == "done"
    with pytest.raises(MurError, match="is at attempt 2, not 1"):
        person.resume(run_id, 0, attempt=1)
    assert (mur.project / "ran").read_text() == "\n\n"


def test_a_rerun_has_the_runs_own_environment_and_fresh_secrets(mur, monkeypatch):
    capsule = mur.shell(env={"allow": ["ACME_TOKEN"]})
    first = mur.serve_process(env={"CFLAGS": "-O1", "ACME_TOKEN": "old-canary"})
    run_id = first.job("echo $CFLAGS ${LDFLAGS-none} ${#ACME_TOKEN}", agent=capsule)["run_id"]
    assert b"old-canary" not in b"".join(file.read_bytes() for file in mur.home.glob("mcp/store.*"))
    server, person = mur.serve(env={"CFLAGS": "-O2", "LDFLAGS": "-s"}), Person(mur)
    with pytest.raises(MurError, match="had ACME_TOKEN, which is not set here"):
        person.resume(run_id, 0, own_environment=True)
    with monkeypatch.context() as patch:
        patch.setenv("ACME_TOKEN", "new")
        person.resume(run_id, 0, own_environment=True)
        assert server.wait(run_id)["jobs"][0]["output"] == "-O1 none 3\n"


def test_it_is_known_beforehand_whether_a_resume_can_work(server, mur, person):
    (folder := mur.project / "sub").mkdir()
    run_id = server.run(job("build", "false"), job("test", "true", "build"), cwd=folder)["run_id"]
    assert "'build' failed" in server.all_jobs(run_id)[1]["settlement"]
    assert "which is failed" in person.why_no_resume(run_id, "test")
    assert "which is failed" in person.why_no_resume(run_id)
    assert person.why_no_resume(run_id, "build") is person.why_no_resume(run_id, failed=True) is None
    folder.rmdir()
    assert "no longer exists" in person.why_no_resume(run_id, "build")
    assert "still running" in person.why_no_resume(server.start(job("a", "sleep 600")), "a")


def test_a_cap_below_what_is_spent_is_refused(server, mur, model):
    model.install(mur, **BILLED)
    model.script("first", "second")
    status = server.run("go", agent=mur.agent())
    more = {"run_id": status["run_id"], "message": "more"}
    assert "has spent" in server.error("mur_job_resume", **more, cost_usd=status["cost_usd"] / 2)
    assert server.resume(**more, cost_usd=status["cost_usd"] * 9)["state"] == "done"


def test_a_runs_time_is_the_union_of_its_attempts(server, person):
    run_id = server.run("sleep 0.1", "sleep 0.1")["run_id"]
    server.resume(run_id, job=0)

    def spans(store):
        run = store.run(run_id)
        (first,), (again, beside) = store.earlier_attempts(run.key), store.jobs(run.key)
        together = max(first.ended_at, beside.ended_at) - min(first.started_at, beside.started_at)
        return store.working_seconds(run), together + again.ended_at - again.started_at

    counted, expected = person.read(spans)
    assert counted == pytest.approx(expected, abs=0.001)
