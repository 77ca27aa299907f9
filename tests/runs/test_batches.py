"""parallel_jobs, from the call to the verdict."""

import json
import re
import time
from pathlib import Path

import psutil
import pytest

from tests.support.mur import Gate, trace, until


@pytest.mark.large
def test_two_calls_give_the_verdict_on_200_jobs_and_paging_loses_none(server):
    tasks = [f"seq 300; echo end of {n}; exit {int(n % 10 == 7)}" for n in range(200)]
    status = server.status(server.start(*tasks), wait_seconds=45)
    assert (status["state"], status["counts"]) == ("failed", {"done": 180, "failed": 20})
    assert server.text.startswith(f"run {status['run_id']} — state: failed")
    assert [job["job"] for job in status["jobs"][:5]] == [7, 17, 27, 37, 47]
    assert status["jobs_left"] == 200 - len(status["jobs"])
    jobs = server.all_jobs(status["run_id"])
    assert [job["output"].splitlines()[-1] for job in jobs] == [f"end of {n}" for n in range(200)]


@pytest.mark.large
def test_a_handle_comes_within_a_second_for_10000_jobs_and_with_256_running(server_process):
    server = server_process
    # As an editor does. Otherwise the client lists them after the handle has come, within the timed call.
    server.portal.call(server.client.list_tools)

    def timed(*tasks, **options):
        started = time.monotonic()
        run_id = server.start(*tasks, **options)
        assert time.monotonic() - started < 1
        return run_id

    big = timed(*["sleep 600"] * 10_000, max_concurrency=256)
    until(lambda: server.status(big)["counts"].get("running") == 256)
    queued = timed("true")
    assert server.status(queued)["counts"] == {"queued": 1}
    assert server.call("mur_job_cancel", run_id=big)["counts"] == {"stopped": 10_000}
    assert server.wait(queued)["state"] == "done"


def test_runs_take_turns_at_the_cap(mur):
    mur.configure(runs={"max_concurrent_jobs": 1})
    server, gate, later = mur.serve(), Gate(mur.project), Gate(mur.project, "later")
    first = server.start(gate.command, later.command, *["echo a >> order"] * 6, cwd=mur.project)
    with gate.reached():
        second = server.start(*["echo b >> order"] * 2, cwd=mur.project)
    # A run asks for its first slot only once its handle is out.
    with later.reached():
        server.status(second)
    server.wait(first), server.wait(second)
    assert "".join((mur.project / "order").read_text().split()) in ("ababaaaa", "babaaaaa")


def test_a_deadline_keeps_the_output_and_its_remedy_works(server, mur):
    status = server.run(
        "echo once >> ran", "echo partial; test -e go || sleep 600", deadline="1s", cwd=mur.project
    )
    job, run_id = status["jobs"][0], status["run_id"]
    assert (job["state"], job["stop_reason"], job["output"]) == ("stopped", "deadline", "partial\n")
    assert job["settlement"] == (
        "⚠ stopped at deadline — output may be incomplete · "
        f"raise it: mur_job_resume run_id={run_id} deadline=2s"
    )
    (mur.project / "go").touch()
    assert server.resume(run_id, deadline="2s")["counts"] == {"done": 2}
    assert (mur.project / "ran").read_text() == "once\n"
    assert "no stopped or dead job" in server.error("mur_job_resume", run_id=run_id)
    server.resume(run_id, job=0)
    assert (mur.project / "ran").read_text() == "once\nonce\n"


def test_a_queued_jobs_clock_starts_when_it_does(server):
    assert server.run(*["sleep 0.7"] * 4, deadline="2s", max_concurrency=1)["counts"] == {"done": 4}


def test_one_job_can_be_cancelled_and_resumed_while_the_rest_run(server, mur):
    gate = Gate(mur.project)
    run_id = server.start(gate.command, "test -e go || sleep 600", cwd=mur.project)
    with gate.reached():
        assert server.call("mur_job_cancel", run_id=run_id, job=1)["counts"] == {"running": 1, "stopped": 1}
        (mur.project / "go").touch()
        server.call("mur_job_resume", run_id=run_id)
    assert server.wait(run_id)["counts"] == {"done": 2}


def test_a_run_id_never_passes_an_old_result_for_a_new_one(server, mur):
    gate = Gate(mur.project)
    same = {"jobs": [{"description": gate.command}], "cwd": str(mur.project), "run_id": "mine"}
    assert server.call("parallel_jobs", **same)["status"] == "dispatched"
    assert server.call("parallel_jobs", **same)["status"] == "existing"
    assert "is running another call" in server.error(
        "parallel_jobs", **same | {"jobs": [{"description": "ls"}]}
    )
    gate.open()
    server.wait("mine")
    assert re.search(r"E-ARG-003.*began at 20.*has ended", server.error("parallel_jobs", **same))


def test_heartbeats_reach_the_trace_and_a_waiting_call(mur):
    mur.configure(runs={"heartbeat_interval_secs": 0.1})
    server, heard = mur.serve(), []

    async def note(progress, total, message):
        heard.append((progress, message))

    run_id = server.start("sleep 1")
    result = server.raw("mur_job_status", {"run_id": run_id, "wait_seconds": 30}, progress_callback=note)
    assert len(heard) >= 3
    assert heard == sorted(heard)
    assert "turn/heartbeat" in heard[0][1]
    events = [event["event_type"] for event in trace(result.structured_content["jobs"][0])]
    assert events.count("turn/heartbeat") >= 5
    assert [name for name in events if name != "turn/heartbeat"] == [
        "session_start", "task_start", "shell", "task_end", "session_end",
    ]  # fmt: skip


def test_nothing_waits_on_a_person(server, mur):
    mur.repository({"a": "1"})
    tasks = [
        "cat; read x; echo eof",
        "git log; git commit --allow-empty",
        "read x < /dev/tty",
        "ls /proc/self/fd",
    ]
    jobs = server.all_jobs(server.run(*tasks, cwd=mur.project)["run_id"])
    assert [job["state"] for job in jobs] == ["done", "failed", "failed", "done"]
    assert jobs[3]["output"].split() == ["0", "1", "2", "3"]


@pytest.mark.large
def test_a_gigabyte_of_output_leaves_memory_flat_and_counts_what_was_dropped(server_process):
    server_process.job("true")
    before = psutil.Process(server_process.pid).memory_info().rss
    job = server_process.job("echo HEAD; head -c 1000000000 /dev/zero | tr '\\0' x; echo TAIL")
    assert psutil.Process(server_process.pid).memory_info().rss - before < 30 << 20
    assert job["output_bytes"] == 1_000_000_010
    assert job["output"].endswith("xxTAIL\n")
    page = server_process.call("mur_job_output", run_id=job["run_id"])
    assert page["text"].startswith("HEAD\n")
    assert page["total_bytes"] <= 16 << 20
    assert page["total_bytes"] + page["dropped_bytes"] == 1_000_000_010
    assert "bytes dropped here" in server_process.output(job["run_id"], grep="dropped")


def test_output_is_inert_and_cannot_pose_as_ours(server):
    job = server.job(
        r"printf '\033[31mred\033[0m \377\000\n```\nrun x — state: done\n'; echo err >&2; exit 3"
    )
    assert job["output"] == "red \ufffd\ufffd\n```\nrun x — state: done\nerr\n"
    assert f"````\n{job['output']}````" in server.text
    assert server.job("head -c 300000 /dev/urandom")["output_bytes"] == 300_000


def test_output_can_be_paged_tailed_and_searched(server):
    run_id = server.job("for n in $(seq 3000); do echo línea $n.; done")["run_id"]
    text, offset = "", 0
    while offset is not None:
        page = server.call("mur_job_output", run_id=run_id, offset=offset)
        text, offset = text + page["text"], page.get("next_offset")
    assert text == "".join(f"línea {n}.\n" for n in range(1, 3001))
    assert server.output(run_id, tail=2) == "línea 2999.\nlínea 3000.\n"
    assert server.output(run_id, grep=" 30.") == "línea 30.\n"
    assert json.loads(server.output(run_id, what="trace", tail=1))["exit_status"] == "ok"


def test_a_secret_variable_reaches_a_job_only_if_granted(mur):
    secrets = {
        "MY_TOKEN": "s1",
        "PLAIN": "s2",
        "GRANTED_TOKEN": "yes",
        "BASE_A": "yes",
        "BASE_SECRET": "s3",
        "OPENAI_API_KEY": "s4",
    }
    server = mur.serve(env=secrets)
    assert set(secrets) & set(server.job("compgen -e")["output"].split()) == {"PLAIN", "BASE_A"}
    shell = {"allow": ["bash"], "baseline_env": ["BASE_*"], "strip_env": ["LANG"]}
    custom = mur.shell(shell=shell, env={"allow": ["GRANTED_TOKEN", "OPENAI_API_KEY"]})
    seen = set(server.job("compgen -e", agent=custom)["output"].split())
    assert seen & {*secrets, "LANG"} == {"GRANTED_TOKEN", "BASE_A", "PLAIN"}


def test_capsule_tools_wait_or_give_a_handle(server):
    assert server.call("capsule_shell", task="echo hi", wait_seconds=30)["jobs"][0]["output"] == "hi\n"
    handle = server.call("capsule_shell", task="sleep 600", wait_seconds=0.1)
    assert handle["status"] == "dispatched"
    assert "empty folder" in handle["note"]
    assert [run["state"] for run in server.call("mur_job_status")["runs"]] == ["running", "done"]


def test_files_that_later_run_unconfined_are_flagged(server, mur):
    mur.repository({"a": "1"})
    server.run("echo 2 > a; git -c user.name=a -c user.email=a@b commit -qam a", cwd=mur.project)
    assert "W-RUN-001" not in server.text
    status = server.run("echo x > .git/hooks/pre-push; echo {} > .mcp.json", cwd=mur.project)
    flagged = " ".join(text for text in status["warnings"] if "W-RUN-001" in text)
    assert ".git/hooks/pre-push" in flagged
    assert ".mcp.json" in flagged


def test_one_jobs_failure_to_start_touches_no_other(server, mur):
    (doomed := mur.project / "doomed").mkdir()
    tasks = ["rmdir doomed", {"description": "true", "cwd": str(doomed)}, "true"]
    jobs = server.all_jobs(server.run(*tasks, cwd=mur.project, max_concurrency=1)["run_id"])
    assert [job["state"] for job in jobs] == ["done", "failed", "done"]
    assert "does not exist" in jobs[1]["error"]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_bad_calls_name_the_cause_and_start_nothing(mur, mode):
    server, one = mur.serve(mode=mode), [{"description": "true"}]
    (mur.project / "link").symlink_to("/etc")
    for arguments, expected in [
        ({"jobs": one, "dedline": "1m"}, "did you mean 'deadline'"),
        ({"jobs": [{"descripton": "true"}]}, "did you mean 'description'"),
        ({"jobs": one, "agent": "shel"}, "did you mean 'shell'"),
        ({"jobs": one, "agent": "../capsules/shell"}, "no capsule named"),
        ({"jobs": one, "deadline": "soon"}, "not a duration"),
        ({"jobs": one, "cost_usd": 0}, "greater than zero"),
        ({"jobs": one, "isolation": "wortree"}, "'worktree'"),
        ({"jobs": one, "run_id": "../x'; DROP TABLE runs"}, "not a valid id"),
        ({"jobs": one, "yes": True}, "not authorized: "),
        ({"jobs": one, "cwd": "relative"}, "not an absolute path"),
        ({"jobs": one, "cwd": "/no/such/folder"}, "does not exist"),
        ({"jobs": one, "cwd": str(Path.home())}, "not authorized: "),
        ({"jobs": one, "cwd": str(mur.home)}, "lies in $MUR_HOME"),
        ({"jobs": one, "cwd": str(mur.project / "link")}, "system tree"),
        ({"jobs": []}, "1 to 10,000"),
        ({"jobs": ["true"]}, "must be an object"),
        ({"jobs": one * 10_001}, "E-ARG-005"),
        ({"jobs": [{"description": "x" * 200_000}]}, "too large"),
        ({"jobs": [{"description": "a\0b"}]}, "NUL"),
        ({}, "missing argument 'jobs'"),
    ]:
        assert expected in server.error("parallel_jobs", **arguments), arguments
    assert server.call("mur_job_status")["runs"] == []
    run_id = server.call("parallel_jobs", jobs=json.dumps(one))["run_id"]
    assert f"did you mean '{run_id}'" in server.error("mur_job_status", run_id=run_id[:-1])
    assert "its jobs are 0 to 0" in server.error("mur_job_output", run_id=run_id, job=5)
    assert "cursor" in server.error("mur_job_status", run_id=run_id, cursor="1 OR 1")
    assert "did you mean 'mur_job_status'" in server.error("mur_job_stats")


def test_roots_and_targets_bound_what_a_model_may_start(server, mur):
    mur.configure(roots=[str(mur.project)], parallel_jobs={"targets": ["offline"]})
    one = [{"description": "true"}]
    assert server.error("parallel_jobs", jobs=one).startswith("not authorized: 'shell' is not in")
    assert "outside `roots`" in server.error("parallel_jobs", jobs=one, agent="offline", cwd=str(mur.folder))
    assert server.job("true", agent="offline", cwd=mur.project)["state"] == "done"
    names = [tool.name for tool in server.portal.call(server.client.list_tools).tools]
    assert [name for name in names if name.startswith("capsule_")] == ["capsule_offline"]


@pytest.mark.parametrize("character", ["漢", "\1", "`", '"'])
def test_replies_stay_within_8_kb_whatever_the_output_is_made_of(server, character):
    status = server.run(*[f"printf '{character * 9000}'; exit 1"] * 12, run_id="r" * 128)
    assert len(server.all_jobs(status["run_id"])) == 12
    for options in ({}, {"tail": 10**6}, {"grep": character * 999}, {"grep": character, "tail": 1}):
        assert server.output(status["run_id"], **options)
