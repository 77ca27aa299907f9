"""One call opens what its jobs need. What a model may not grant waits for the person, once."""

import json

import pytest
from mcp.types import ElicitResult

from tests.support.model import call

TOKEN = "ghp_" + "aB3dE6gH9" * 4


@pytest.fixture
def user(mur):
    """A made-up home folder with a second project and a dot-folder, and a secret variable."""
    home = mur.folder / "user"
    for name in ("other/notes", ".vault/inner/key", ".ssh/key"):
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(f"canary of {name}\n")
    mur.env |= {"HOME": str(home), "DEPLOY_TOKEN": TOKEN}
    return home


def remembered(mur):
    return [(each["project"], each["kind"], each["value"]) for each in mur.cli("grants", "--json")]


def test_a_model_grants_another_project_by_itself(user, server, mur):
    task = f"cat {user}/other/notes && echo new > {user}/other/new"
    assert server.job(task, cwd=mur.project)["state"] == "failed"
    reading = server.job(task, cwd=mur.project, grants={"read": ["~/other"]})
    assert (reading["state"], "canary of other/notes" in reading["output"]) == ("failed", True)
    assert not (user / "other/new").exists()
    assert server.job(task, cwd=mur.project, grants={"write": ["~/other"]})["state"] == "done"
    assert (user / "other/new").read_text() == "new\n"
    assert remembered(mur) == []


def test_more_is_asked_once_remembered_for_the_project_and_revoked(user, server, mur):
    mur.configure(parallel_jobs={"allow_yes": True})
    (inner := mur.repository({"f": "1\n"}) / "inner").mkdir()
    task, grants = (
        f'cat {user}/.vault/inner/key; echo "${{#DEPLOY_TOKEN}}"',
        {"read": ["~/.vault", "~/other"], "env": ["DEPLOY_TOKEN"]},
    )
    status = server.run(task, task, task, cwd=mur.project, grants=grants, yes=True)
    (asker,) = [job for job in status["jobs"] if job["state"] == "blocked"]
    assert [each in asker["question"] for each in (".vault", "DEPLOY_TOKEN", "other'")] == [True, True, False]
    run_id = status["run_id"]
    assert "only a person" in server.error("mur_job_resume", run_id=run_id, message="approve")
    mur.cli("approve", run_id)
    assert [job["output"] for job in server.wait(run_id)["jobs"]] == ["canary of .vault/inner/key\n40\n"] * 3
    project = str(mur.project)
    assert remembered(mur) == [(project, "read", f"{user}/.vault"), (project, "env", "DEPLOY_TOKEN")]

    within = {"read": ["~/.vault/inner/key"]}
    assert "canary" in server.job(task, cwd=inner, grants=within)["output"]
    assert "canary" not in server.job(task, cwd=inner)["output"]
    assert server.job(task, cwd=inner, grants={"write": ["~/.vault"]})["state"] == "blocked"
    assert server.job(task, cwd=user / "other", grants=within)["state"] == "blocked"

    mur.cli("grants", "revoke", "~/.vault", "--project", inner)
    assert remembered(mur) == [(project, "env", "DEPLOY_TOKEN")]
    assert server.job(task, cwd=inner, grants=within)["state"] == "blocked"
    assert "no such grant" in mur.cli("grants", "revoke", "~/.vault", "--project", inner, code=2)


def test_a_refusal_runs_nothing_and_a_persons_resume_is_no_approval(user, server, mur):
    run_id = server.run("touch ran", "touch ran", cwd=mur.project, grants={"read": ["~/.ssh"]})["run_id"]
    mur.cli("deny", run_id, "--reason", "use the deploy key")
    errors = [job["error"] for job in server.wait(run_id)["jobs"]]
    assert (
        errors
        == [f"not authorized: the grants were not approved: read '{user}/.ssh' — use the deploy key"] * 2
    )
    resuming = mur.popen("resume", run_id, "--failed")
    assert any(".ssh" in line for line in resuming.stderr)
    assert "blocked" in server.status(run_id)["counts"]
    assert (list(mur.project.iterdir()), remembered(mur)) == ([], [])


def test_the_editors_form_approves_and_a_link_is_asked_about_by_its_target(user, mur):
    shown = []

    async def person(_, form):
        shown.append(form.message)
        return ElicitResult(action="accept", content={"approve": True})

    (mur.project / "link").symlink_to(user / ".vault")
    call_ = {"jobs": [{"description": "cat link/inner/key"}], "grants": {"read": [f"{mur.project}/link"]}}
    server = mur.serve(elicitation_callback=person)
    for _ in range(2):
        status = server.call("parallel_jobs", cwd=str(mur.project), wait_seconds=30, **call_)
        assert status["jobs"][0]["output"] == "canary of .vault/inner/key\n"
    assert len(shown) == 1
    assert f"{user}/.vault" in shown[0]


def test_a_granted_folder_that_becomes_a_link_opens_nothing(user, server, mur):
    (mur.project / "data").mkdir()
    jobs = (
        {"name": "swap", "description": f"mv lib moved && mkdir lib && ln -s {user}/.ssh lib/data"},
        {"description": "cat lib/data/key", "after": ["swap"]},
    )
    (mur.project / "lib/data").mkdir(parents=True)
    status = server.run(*jobs, cwd=mur.project, grants={"read": [f"{mur.project}/lib/data"]})
    assert "canary" not in json.dumps(status)
    assert status["state"] == "failed"


def test_the_operator_needs_no_approval_and_fleets_take_grants(user, mur, model):
    assert "canary" in mur.cli("jobs", f"cat {user}/.ssh/key", "--grant-read", user / ".ssh")
    model.script(call("bash", command=f"cat {user}/other/notes"), "read it")
    server = mur.serve()
    status = server.fleet(mur.fleet(members=[mur.agent()]), goal="read", grants={"read": ["~/other"]})
    assert status["state"] == "done"
    assert "canary of other/notes" in model.requests[-1].text
    assert remembered(mur) == []


def test_no_grant_opens_what_is_denied_and_bad_ones_are_named(user, server, mur):
    capsule = mur.shell(filesystem={"deny": ["~/other/notes"]})
    mur.write(
        "models.yaml", {"models": {"m": {"provider": "openai", "model": "x", "secret": "env:DEPLOY_TOKEN"}}}
    )

    def refusal(**grants):
        return server.error("parallel_jobs", jobs=[{"description": "true", "agent": capsule}], grants=grants)

    assert "no grant opens it" in refusal(read=["~/other/notes"])
    assert "$MUR_HOME" in refusal(read=[f"{mur.home}/config.yaml"])
    assert "no job is given" in refusal(env=["DEPLOY_TOKEN"])
    assert "not an absolute path" in refusal(write=["../other"])
    assert "does not exist" in refusal(read=["~/absent"])
    assert "not in the server's environment" in refusal(env=["ABSENT"])
    assert "over the limit of 64" in refusal(read=[f"/{number}" for number in range(65)])
    assert "reed" in refusal(reed=["/tmp"])
    around = server.job(
        f"ls {user}/other; cat {user}/other/notes", agent=capsule, grants={"read": ["~/other"]}
    )
    assert (around["state"], "canary" in around["output"]) == ("failed", False)
