"""Each attempt has the authority of whoever asked for it, and no more."""

from mcp.types import ElicitResult

from tests.support.model import call
from tests.support.mur import Gate, until

ASKS = {"tools": [{"pattern": "bash", "policy": "ask"}]}


def test_a_persons_yes_does_not_pass_to_a_model_that_resumes_a_live_job(server, mur, model):
    gate = Gate(mur.project)
    commands = {"a": "touch first", "b": f"{gate.command}", "go on": "touch second"}
    model.script(lambda asked: "finished" if asked.answered else call("bash", command=commands[asked.last]))
    agent = mur.agent(entitlements=ASKS)
    mur.popen("jobs", "a", "b", "--yes", "--agent", agent, "--run-id", "mine", "--cwd", mur.project)
    with gate.reached():
        until(lambda: "done" in server.status("mine")["counts"])
        assert (mur.project / "first").exists()
        status = server.resume("mine", job=0, message="go on")
        assert "touch second" in status["jobs"][0]["question"]
        assert not (mur.project / "second").exists()
        mur.cli("approve", "mine")
    until(lambda: server.status("mine")["state"] == "done")
    assert (mur.project / "second").exists()


def test_a_model_may_not_type_into_a_terminal_that_it_could_not_have_started(server, mur):
    run_id = server.start({"description": "echo up; read line", "terminal": True})
    server.output(run_id, offset=0, wait_seconds=45)
    mur.configure(parallel_jobs={"targets": ["offline"]})
    assert server.error("mur_job_resume", run_id=run_id, job=0, message="ls").startswith("not authorized:")


def test_a_form_that_the_client_declines_is_not_called_a_persons_refusal(mur, model):
    async def decline(*_):
        return ElicitResult(action="decline")

    model.script(call("bash", command="true"), "gave up")
    status = mur.serve(elicitation_callback=decline).run("go", agent=mur.agent(entitlements=ASKS))
    assert "client" in status["jobs"][0]["refused_calls"][0]
    assert "a person" not in model.requests[-1].last.lower()


def test_a_question_that_times_out_takes_its_slot_back(mur, model):
    mur.configure(runs={"max_concurrent_jobs": 1})
    server, gate = mur.serve(), Gate(mur.project)
    model.script(call("request_input", prompt="?"), call("bash", command=gate.command), "finished")
    server.start("go", agent=mur.agent(lifecycle={"input_timeout_secs": 0.1}), cwd=mur.project)
    with gate.reached():
        other = server.start("true")
        assert server.status(other, wait_seconds=0.3)["counts"] == {"queued": 1}
    assert server.wait(other)["state"] == "done"
