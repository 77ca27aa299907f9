"""mur_job_apply and `mur-mcp apply`."""

import json
import os

import pytest
from mcp.types import ElicitResult

from tests.support.projects import apply, done, git, large, refused_apply, repository, tree, write

LINES = "".join(f"{number}\n" for number in range(1, 10))


def test_a_dirty_folder_is_merged_and_its_index_and_head_are_left_alone(server, mur):
    project = repository(mur.project, {"f": LINES, "g": "", ".gitignore": "*cache\n"})
    job = done(server, "sed -i s/1/job/ f; chmod +x f; rm g; touch .cache; git add -A", project)
    write(project, {"f": LINES.replace("9", "user")})
    before = tree(project / ".git")
    applied = apply(server, job)
    assert applied["files"] == ["f", "g"]
    assert ".cache" in " ".join(applied["warnings"])
    assert (project / "f").read_text() == LINES.replace("9", "user").replace("1", "job")
    assert os.access(project / "f", os.X_OK)
    assert set(tree(project)) == {"f", ".gitignore"}
    assert tree(project / ".git") == before
    merged = tree(project)
    assert not apply(server, job).get("files")
    assert tree(project) == merged


@pytest.mark.parametrize(
    ("task", "users_edit", "named"),
    [
        ("sed -i s/1/job/ f", {"f": LINES.replace("1", "user")}, "f"),
        ("rm f", {"f": "edited"}, "f"),
        ("echo job > new", {"new": "user"}, "new"),
        ("printf '\\0job' >> binary", {"binary": b"user\0\n\n\n\n"}, "binary"),
        ("rm -r d; touch d", {"d/more": ""}, "d"),
        ("mkdir new; touch new/x", {"new": ""}, "new"),
    ],
)
def test_a_conflict_names_its_files_and_changes_nothing(server, mur, task, users_edit, named):
    project = write(mur.project, {"f": LINES, "binary": b"\0\n\n\n\n", "d/x": ""})
    job = done(server, f"{task}; touch a z", project, "copy")
    before = tree(write(project, users_edit))
    assert f"conflict in '{named}'" in refused_apply(server, job)
    assert tree(project) == before


def test_nothing_is_written_through_a_link_or_into_git(server, mur):
    project, outside = repository(mur.project, {"d/x": ""}), write(mur.folder / "outside", {"x": ""})
    hooks = "for g in .git .GIT sub/.git; do mkdir -p $g/hooks; echo true > $g/hooks/pre-commit; done"
    apply(server, done(server, hooks, project))
    assert list(project.glob("**/pre-commit")) == []
    job = done(server, "echo job > d/x; echo job > d/y", project)
    (project / "d").rename(project / "moved")
    (project / "d").symlink_to(outside)
    assert "conflict" in refused_apply(server, job)
    assert [path.read_text() for path in outside.iterdir()] == [""]


def test_files_that_later_run_unconfined_are_flagged(server, mur):
    project = repository(mur.project, {"f": ""})
    git(project, "config", "core.hooksPath", "tools/hooks")
    task = (
        "mkdir -p tools/hooks sub; touch tools/hooks/pre-push sub/.envrc .mcp.json plain; ln -s sub .vscode"
    )
    job = done(server, task, project)
    command = refused_apply(server, job).partition("run: mur-mcp ")[2]
    assert not (project / "plain").exists()
    assert apply(server, job, paths=["plain"])["files"] == ["plain"]
    (flag,) = mur.cli(*command.split(), "--json")["warnings"]
    assert "W-RUN-001]: '.mcp.json', '.vscode', 'sub/.envrc', 'tools/hooks/pre-push' came" in flag


def test_a_resumed_job_is_applied_on_top_of_its_first_attempt(server, mur):
    project = write(mur.project, {"f": LINES})
    job = done(server, "sed -i 1s/^/x/ f", project, "copy")
    write(project, {"f": LINES.replace("9", "user")})
    apply(server, job)
    server.resume(job["run_id"], job=0)
    apply(server, job)
    assert (project / "f").read_text() == "xx" + LINES.replace("9", "user")


def test_apply_obeys_the_cwd_rules(server, mur):
    job = done(server, "touch f", mur.project, "copy")
    mur.configure(roots=[str(mur.folder / "elsewhere")])
    assert refused_apply(server, job).startswith("not authorized:")
    assert tree(mur.project) == {}


def test_a_fleets_members_share_one_copy_which_is_applied_with_no_job(either_server, mur, model):
    project = write(mur.project, {"f": "", **large("node_modules")})
    steps = [{"id": name, "member": "shell", "task": f"echo {name} > node_modules/{name}"} for name in "ab"]
    last = {"id": "c", "member": "shell", "task": "cat node_modules/[ab] > f", "depends_on": ["a", "b"]}
    model.script(json.dumps({"steps": [*steps, last]}))
    fleet = mur.fleet(members=["shell", "offline"], router=mur.agent("boss"))
    status = either_server.fleet(fleet, goal="g", cwd=project, isolation="copy")
    assert either_server.call("mur_job_apply", run_id=status["run_id"])["files"] == ["f"]
    assert (project / "f").read_text() == "a\nb\n"
    assert os.listdir(project / "node_modules") == ["bulk"]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_person_approves_such_an_apply_in_the_editors_form(mur, mode):
    shown, answers = [], iter([False, True])

    async def person(_, form):
        shown.append(form.message)
        return ElicitResult(action="accept", content={"approve": next(answers)})

    server = mur.serve(mode=mode, elicitation_callback=person)
    job = done(server, "echo planted > .envrc", repository(mur.project, {"f": ""}))
    assert "a person must approve" in refused_apply(server, job)
    assert not (mur.project / ".envrc").exists()
    assert apply(server, job)["files"] == [".envrc"]
    assert [".envrc" in message for message in shown] == [True, True]
