"""The changes of a job that works in place, and taking them back."""

import os
import re
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.mur import files_holding, until
from tests.support.projects import (
    AS_JOB,
    apply,
    contents,
    done,
    git,
    large,
    refused_undo,
    repository,
    state_of,
    tree,
    undo,
    write,
)

LINES = "".join(f"{number}\n" for number in range(1, 10))


def test_a_clean_is_shown_undone_and_redone(either_server, mur):
    server, project = (
        either_server,
        repository(mur.project, {"f": LINES, ".gitignore": ".env\n*.db\nlogs/\n"}),
    )
    write(project, {"notes/plan": "mine\n", ".env": "KEY=1\n", "app.db": b"\0db", "logs/a": "", "run": "x"})
    (project / "run").chmod(0o750)
    os.setxattr(project / "notes/plan", "user.label", b"draft")
    before, in_git = tree(project), tree(project / ".git")
    idle = done(server, "cat f; touch f; mkdir __pycache__; touch __pycache__/a.pyc", project, "none")
    assert not {"diffstat", "changes"} & idle.keys()
    assert tree(project / ".git") == in_git
    before = tree(project)

    job = server.job("sed -i s/1/job/ f; git clean -qfdx; echo new > a; exit 3", cwd=project)
    assert (job["state"], job["changes"]) == ("failed", "applied")
    assert job["diffstat"].startswith("7 files changed")
    assert server.text.index("deleted .env") < server.text.index("deleted run")
    assert "-mine" in server.output(job["run_id"], job=0, what="diff")
    after = tree(project)
    undo(server, job)
    assert (tree(project), state_of(server, job)) == (before, "undone")
    assert os.getxattr(project / "notes/plan", "user.label") == b"draft"
    assert not undo(server, job).get("files")
    apply(server, job)
    assert (tree(project), state_of(server, job)) == (after, "applied")


def test_what_the_user_changed_since_stays_and_a_conflict_changes_nothing(server, mur):
    project = write(mur.project, {"f": LINES, "g": LINES, "d/x": "x"})
    job = done(server, "sed -i s/1/job/ f g; rm -r d; mkdir new; touch new/a", project, "none")
    write(project, {"f": LINES.replace("1", "job").replace("9", "user"), "g": "user\n", "new/mine": "mine"})
    before = tree(project)
    assert "conflict in 'g'," in refused_undo(server, job)
    assert "not among" in refused_undo(server, job, paths=["../f"])
    assert (tree(project), state_of(server, job)) == (before, "applied")
    assert undo(server, job, paths=["f", "d", str(project / "new")])["files"] == ["d/x", "f", "new/a"]
    merged = LINES.replace("9", "user").encode()
    assert contents(project) == {"f": merged, "g": b"user\n", "d/x": b"x", "new/mine": b"mine"}
    assert state_of(server, job) == "partly applied"


def test_an_edit_of_the_users_that_lies_in_the_set_can_be_had_back(server, mur):
    project = write(mur.project, {"mine": "old\n"})
    run_id = server.start("touch jobs; echo up; sleep 600", cwd=project)
    until(lambda: server.status(run_id)["jobs"][0]["output"])
    write(project, {"mine": "typed meanwhile\n"})
    server.call("mur_job_cancel", run_id=run_id)
    server.wait(run_id)
    undo(server, job := {"run_id": run_id, "job": 0})
    assert contents(project) == {"mine": b"old\n"}
    apply(server, job, paths=["mine"])
    assert contents(project) == {"mine": b"typed meanwhile\n"}


def test_large_ignored_folders_and_moved_refs_are_reported_and_never_claimed(server, mur):
    project = repository(mur.project, {"f": "1\n", ".gitignore": "deps/\ndata/\nsmall/\n"})
    write(project, {**large("deps"), **large("data"), "small/a": "kept"})
    git(project, "branch", "side")
    write(project, {"f": "stashed\n"})
    git(project, "stash", "-q")
    refs, grow = git(project, "show-ref", "--head"), "rm small/a; touch small/{1..600}"
    moves = "git checkout -qb new; git branch -qD side; git stash drop -q; "
    moves += "git branch -qf main $(git commit-tree -m x HEAD:)"
    job = done(
        server, f"{AS_JOB}; rm -r deps; {grow}; echo 2 > f; {moves}; git commit -qam job", project, "none"
    )
    assert "undo does not cover deps/: removed" in server.text
    restore = re.search(r"run in \S+: (git .*)", server.text)[1]
    warnings = " ".join(undo(server, job)["warnings"])
    assert "does not cover deps/" in warnings
    assert "what is in data is not recorded" in warnings
    assert contents(project / "small") == {"a": b"kept"}
    subprocess.run(restore, shell=True, cwd=project, check=True)
    git(project, "branch", "-D", "new")
    assert (git(project, "show-ref", "--head"), git(project, "status", "-s")) == (refs, "")


def test_a_repository_that_is_removed_replaced_or_made_is_never_claimed(either_server, mur):
    def notes(command):
        job = done(either_server, f"{AS_JOB}; {command}", project, "none")
        assert set(job["change_notes"]) <= set(undo(either_server, job)["warnings"])
        return " ".join(job["change_notes"])

    project = repository(mur.project, {"f": "1\n"})
    assert "undo does not cover vendor/.git: made" in notes("git clone -q . vendor")
    replaced = notes("rm -rf .git; git init -qb main; git add f; git commit -qm new")
    assert replaced == f"undo does not cover the commits of HEAD, main: they are gone from {project}"
    assert notes("rm -rf .git vendor/.git").startswith("undo does not cover .git, vendor/.git: removed")


@pytest.mark.parametrize("cwd", [".", "ignored"])
def test_moved_refs_are_reported_for_each_repository_within_reach(server, mur, cwd):
    project = repository(mur.project, {".gitignore": "/ignored/\n"})
    inner = repository(project / cwd / "inner", {"f": "1\n"})
    heads = [git(each, "rev-parse", "HEAD") for each in (project, inner)]
    commit = "git commit -q --allow-empty -m job"
    job = done(server, f"{AS_JOB}; {commit}; cd inner; {commit}", project / cwd, "none")
    for note in job["change_notes"]:
        folder, restore = re.search(r"run in (\S+): (git .*)", note).groups()
        subprocess.run(restore, shell=True, cwd=folder, check=True)
    assert [git(each, "rev-parse", "HEAD") for each in (project, inner)] == heads


@pytest.mark.parametrize("cwd", [".", "sub"])
@pytest.mark.parametrize("modes", ["a+w", "a-w"])
def test_a_chmod_of_everything_is_counted_and_undone_with_the_folder_itself(server, mur, cwd, modes):
    def state():
        return tree(project), project.stat().st_mode

    project = repository(mur.project, {"sub/a": "", "sub/-d/b": ""})
    (project / cwd).chmod(0o750)
    before = state()
    job = done(server, f"find . -name .git -prune -o -exec chmod {modes} {{}} +", project / cwd, "none")
    assert job["diffstat"] == "2 files changed"
    after = state()
    for move, expected in ((undo, before), (apply, after), (undo, before)):
        move(server, job)
        assert state() == expected
    assert done(server, "chmod 700 .", project / cwd, "none")["diffstat"] == "1 folder changed"


def test_an_undo_names_the_granted_folders_that_it_does_not_cover(server, mur):
    other = write(mur.folder / "other", {"f": ""})
    job = done(server, f"touch made; rm {other}/f", mur.project, "none", grants={"write": [str(other)]})
    (warning,) = undo(server, job)["warnings"]
    assert warning.startswith("what a grant opened is not recorded")
    assert warning.endswith("/other")
    assert "warnings" not in undo(server, done(server, "touch made", mur.project, "none"))


def test_what_is_denied_stays_out_of_the_record(server, mur):
    project = write(mur.project, {"sub/.env": "canary-denied", "sub/open": "canary-open"})
    job = done(server, "echo 1 > f", project, "none", agent=mur.shell(filesystem={"deny": ["**/.env"]}))
    assert files_holding(mur.home / "mcp", "canary-open")
    assert not files_holding(mur.home / "mcp", "canary-denied")
    assert undo(server, job)["files"] == ["f"]
    assert (project / "sub/.env").exists()


def test_a_job_in_a_subfolder_has_the_repositorys_ignores_and_paths(server, mur):
    project = repository(mur.project, {"sub/f": "1\n", "other": "", ".gitignore": "deps/\n"})
    job = done(server, "rm f; touch deps/new", write(project / "sub", large("deps")), "none")
    assert "sub/deps/: changed" in server.text
    assert undo(server, job)["files"] == ["sub/f"]


def test_past_the_bound_the_job_runs_and_its_handle_says_that_there_is_no_undo(server, mur):
    done(server, "true", write(mur.project, {"f": ""}), "none")
    with (mur.project / "huge").open("wb") as file:
        file.truncate(3 << 30)
    job = done(server, "rm f", mur.project, "none")
    assert "there is no undo" in " ".join(server.handle["warnings"])
    assert "changes" not in job
    write(mur.project, {".gitignore": "huge\n"})
    job = done(server, "rm huge; touch f", mur.project, "none")
    assert "undo does not cover huge: removed" in server.text
    assert undo(server, job)["files"] == ["f"]


def test_a_killed_servers_job_is_recorded_and_undone(server_process, mur):
    project = write(mur.project, {"f": "kept\n"})
    run_id = server_process.start("rm f; echo gone; sleep 600", cwd=project)
    until(lambda: server_process.status(run_id)["jobs"][0]["output"])
    server_process.kill()
    other = mur.serve()
    assert other.status(run_id)["jobs"][0]["diffstat"] == "1 file changed, 1 deletion(-)"
    undo(other, {"run_id": run_id, "job": 0})
    assert contents(project) == {"f": b"kept\n"}


@pytest.mark.parametrize("damage", ["record", "content", "missing"])
def test_a_damaged_record_is_a_clear_error_and_changes_nothing(server, mur, damage):
    project = write(mur.project, {"a": "first\n", "b": "second\n"})
    job = done(server, "echo job | tee a b", project, "none")
    (pack,) = mur.home.glob("mcp/projects/*/pack.sqlite3")
    with closing(sqlite3.connect(pack)) as store, store:
        if damage == "record":
            write(job["folder"], {"changes/1.json": '{"format": "mur-mcp changes", "version": 1'})
        else:
            verb = "DELETE FROM contents" if damage == "missing" else "UPDATE contents SET content = x'00'"
            store.execute(f"{verb} WHERE content = ?", (b"second\n",))
    before = tree(project)
    assert "damaged" in refused_undo(server, job)
    assert tree(project) == before


def test_a_record_that_cannot_be_ended_says_why_and_ends_once_that_is_mended(server, mur):
    name = "d" * 200
    line = f"rm f; for n in {{1..25}}; do mkdir {name}; cd {name}; done"
    job = done(server, line, write(mur.project, {"f": "kept"}), "none")
    assert "File name too long" in refused_undo(server, job)
    subprocess.run(["rm", "-r", mur.project / name], check=True)
    undo(server, job)
    assert contents(mur.project) == {"f": b"kept"}


def test_a_redo_does_not_bring_back_what_the_user_had_removed(server, mur):
    job = done(server, "touch kept unwanted", mur.project, "none")
    for move in (undo, apply):
        move(server, job)
    (mur.project / "unwanted").unlink()
    for move in (undo, apply):
        move(server, job)
    assert contents(mur.project) == {"kept": b""}
    assert apply(server, job, paths=["unwanted"])["files"] == ["unwanted"]
