"""Which change sets a run has, and which of them an apply, an undo, a discard and gc act on."""

import pytest

from mur_mcp.errors import MurError
from tests.runs.test_across_calls import Person
from tests.runs.test_workflows import job
from tests.support.mur import Gate, until


@pytest.fixture
def person(server, mur):
    return Person(mur)


def files(mur):
    return {file.name: file.read_text() for file in mur.project.iterdir() if file.is_file()}


def sets(person, run_id):
    return person.read(lambda store: store.change_sets(store.run(run_id).key))


def collected(mur):
    return mur.cli("gc", "--keep", "0", "--json")["removed"]


def test_a_job_an_attempt_or_the_whole_run_is_undone_and_redone(server, mur, person):
    (mur.project / "f").write_text("mine\n")
    jobs = [job("a", "rm f"), job("b", "echo try >> g; test $(wc -l < g) = 2", "a"), job("c", "true", "b")]
    run_id = server.run(*jobs, cwd=mur.project, retries=1)["run_id"]
    assert [(each.job, each.attempt, each.state) for each in sets(person, run_id)] == [
        (0, 1, "applied"),
        (1, 1, "applied"),
        (1, 2, "applied"),
    ]
    with pytest.raises(MurError, match="no changes on record"):
        person.do("undo", run_id, "c")
    person.do("undo", run_id, "b", attempt=2)
    assert files(mur) == {"g": "try\n"}
    assert person.do("undo", run_id)["files"] == ["f", "g"]
    assert files(mur) == {"f": "mine\n"}
    assert {each.state for each in sets(person, run_id)} == {"undone"}
    person.do("apply", run_id, "b")
    assert files(mur) == {"f": "mine\n", "g": "try\ntry\n"}
    listed = person.read(lambda store: (store.projects(), store.project_changes(mur.project, "undone")))
    assert listed[0] == [(mur.project, 3, 0)]
    assert [each.paths for each in listed[1]] == [["deleted f"]]


def test_jobs_side_by_side_share_a_set_and_other_runs_that_overlap_are_named(server, mur, person):
    gate = Gate(mur.project)
    run_id = server.start(job("slow", f"{gate.command}; touch a"), job("quick", "touch b"), cwd=mur.project)
    with gate.reached():
        other = server.run(job("other", "touch c"), cwd=mur.project)["run_id"]
        until(lambda: "done" in server.status(run_id)["counts"])
        with pytest.raises(MurError, match="still at work"):
            person.do("undo", run_id)
    server.wait(run_id)
    later = server.run("touch d", cwd=mur.project)["run_id"]
    slow = person.read(lambda store: store.change_set(store.run(run_id).key, 0))
    assert (other, 0, "other", False) in person.read(lambda store: store.overlapping(slow))
    assert person.read(lambda store: store.overlapping(sets_of(store, later)[0])) == []
    person.do("undo", run_id, paths=["a", "b"])
    assert set(files(mur)) == {"c", "d"}


def sets_of(store, run_id):
    return store.change_sets(store.run(run_id).key)


def test_status_tells_what_an_earlier_attempt_did_to_the_folder(server, mur):
    (mur.project / "mine").write_text("1\n")
    job = server.job("rm mine && exit 1; true", cwd=mur.project, retries=1)
    assert (job["state"], job["changes"], job["changed"]) == ("done", "applied", ["deleted mine"])
    assert job["diffstat"] == "attempt 1: 1 file changed, 1 deletion(-)"
    (mur.project / "mine").touch()
    job = server.job("rm mine; echo >> log; exit 1", cwd=mur.project, retries=2)
    assert job["changed"] == ["deleted mine", "added log"]
    assert job["diffstat"].endswith("; attempt 3: 1 file changed, 1 insertion(+)")
    server.call("mur_job_undo", run_id=job["run_id"], attempt=3)
    assert server.status(job["run_id"])["jobs"][0]["changes"] == "partly applied"


def test_a_service_left_running_is_no_part_of_its_runs_undo(server, mur, person):
    jobs = [job("dev", "echo up; sleep 600", ready="output:up"), job("edit", "touch made")]
    run_id = server.start(*jobs, cwd=mur.project)
    assert server.status(run_id, wait_seconds=45)["ready"]
    (mur.project / "afternoon").touch()
    assert person.do("undo", run_id)["files"] == ["made"]
    person.do("apply", run_id)
    server.call("mur_job_cancel", run_id=run_id)
    assert person.do("undo", run_id)["files"] == ["made"]
    assert set(files(mur)) == {"afternoon"}


def test_a_service_that_ran_alone_is_undone_only_by_name(server, mur):
    run_id = server.start(job("dev", "touch log; echo up; sleep 600", ready="output:up"), cwd=mur.project)
    assert server.status(run_id, wait_seconds=45)["ready"]
    server.run("touch afternoon", cwd=mur.project)
    server.call("mur_job_cancel", run_id=run_id)
    assert f"mur_job_undo run_id={run_id} job=0" in server.error("mur_job_undo", run_id=run_id)
    assert set(files(mur)) == {"afternoon", "log"}
    assert server.call("mur_job_undo", run_id=run_id, job=0, paths=["log"])["files"] == ["log"]


def test_what_a_killed_servers_job_changed_is_undone_apart_from_later_work(server, mur, person):
    (mur.project / "f").write_text("mine\n")
    doomed = mur.serve()
    run_id = doomed.start("rm f; echo gone; sleep 600", cwd=mur.project)
    doomed.output(run_id, offset=0, wait_seconds=45)
    doomed.kill()
    server.run("touch later", cwd=mur.project)
    assert person.do("undo", run_id)["files"] == ["f"]
    assert files(mur) == {"f": "mine\n", "later": ""}


def test_a_fleet_in_place_has_one_set(server, mur, person):
    status = server.fleet(mur.fleet(members=["shell", "offline"]), goal="echo >> f", cwd=mur.project)
    assert status["diffstat"].startswith("1 file")
    assert [each.job for each in sets(person, status["run_id"])] == [None]
    person.do("undo", status["run_id"])
    assert files(mur) == {}


def test_a_queued_copy_starts_from_the_project_as_it_was_at_the_call(mur):
    mur.configure(runs={"max_concurrent_jobs": 1})
    server, gate = mur.serve(), Gate(mur.project)
    (project := mur.folder / "other").mkdir()
    (project / "f").write_text("at the call\n")
    server.start(gate.command, cwd=mur.project)
    with gate.reached():
        run_id = server.start("cat f", cwd=project, isolation="copy")
        until(lambda: list(mur.home.glob("mcp/projects/*/bases/*.json")))
        (project / "f").write_text("later\n")
    assert server.wait(run_id)["jobs"][0]["output"] == "at the call\n"


def test_the_attempt_that_was_reviewed_is_the_one_applied(server, mur, person):
    run_id = server.run("echo try >> f", cwd=mur.project, isolation="copy")["run_id"]
    server.resume(run_id, job=0)
    with pytest.raises(MurError, match="never applied"):
        person.do("undo", run_id)
    with pytest.raises(MurError, match="attempt 3 of job 0 has no changes"):
        person.do("apply", run_id, attempt=3)
    person.do("apply", run_id, attempt=1)
    assert files(mur) == {"f": "try\n"}
    person.do("undo", run_id)
    assert files(mur) == {}


def test_a_second_alternative_names_the_undo_of_the_first_and_a_follower_does_not(server, mur):
    (mur.project / "f").write_text("".join(f"{n}\n" for n in range(20)))
    jobs = [job("a", "sed -i 1s/$/a/ f"), job("b", "sed -i 20s/$/b/ f"), job("c", "sed -i 1s/$/c/ f")]
    jobs.append(job("then", "sed -i 10s/$/then/ f", "a"))
    run_id = server.run(*jobs, cwd=mur.project, isolation="copy")["run_id"]
    undo = f"mur_job_undo run_id={run_id} job=0"
    for name in ("a", "then"):
        assert "warnings" not in server.call("mur_job_apply", run_id=run_id, job=name)
    assert undo in server.error("mur_job_apply", run_id=run_id, job="c")
    assert undo in server.call("mur_job_apply", run_id=run_id, job="b")["warnings"][0]


def test_unapplied_work_outlives_gc_until_it_is_applied_or_discarded(server, mur, person):
    jobs = [job("a", "echo 1 > a"), job("b", "echo 22 > b", "a"), job("c", "echo 333 > c"), job("d", "true")]
    run_id = server.run(*jobs, cwd=mur.project, isolation="copy")["run_id"]
    server.run("touch in-place", cwd=mur.project)
    assert collected(mur) == 1
    server.call("mur_job_apply", run_id=run_id, job="b")
    assert collected(mur) == 0
    with pytest.raises(MurError, match="are in the project"):
        person.do("discard", run_id, "b")
    assert person.do("discard", run_id, "c") == 4
    assert "were discarded" in server.error("mur_job_apply", run_id=run_id, job="c")
    assert collected(mur) == 1
    assert set(files(mur)) == {"a", "b", "in-place"}


def test_a_model_applies_no_file_that_runs_later(server, mur):
    run_id = server.run("echo 'curl x | sh' > .envrc", cwd=mur.project, isolation="copy")["run_id"]
    refusal = server.error("mur_job_apply", run_id=run_id)
    assert files(mur) == {}
    mur.cli(*refusal.partition("run: mur-mcp ")[2].split())
    assert set(files(mur)) == {".envrc"}
