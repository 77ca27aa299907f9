"""What an isolated job made reaches the project, or is named; and nothing of the user's goes on the way."""

import os
import subprocess
import sys
import threading

import pytest

from mur_mcp.workspace.snapshot import Scanner
from mur_mcp.workspace.users_folder import UsersFolder
from tests.support.projects import (
    AS_JOB,
    apply,
    contents,
    done,
    git,
    large,
    refused_apply,
    repository,
    state_of,
    tree,
    undo,
    write,
)

LINES = "".join(f"{number}\n" for number in range(1, 10))
GIT_WORK = f"""{AS_JOB}
git checkout -qb side; echo side > s; git add s; git commit -qm 'On the side'; git checkout -q main
echo stashed >> g; git stash -q; git tag v1
echo 1 > a; git add a; git commit -qm First; echo forced > out.gz; git add -f out.gz; git commit -qm Second
git gc -q; echo left > f; echo staged > late.gz; git add -f late.gz"""


def kept_refs(project):
    names = git(project, "for-each-ref", "--format=%(refname)", "refs/mur-mcp").split()
    return {
        name.split("/", 4)[4].partition("/")[0] + "/" * ("stash" in name): name
        for name in names
        if "/heads/main" not in name
    }


def test_the_branch_has_the_jobs_own_commits_and_its_other_refs_are_kept(either_server, mur):
    project = repository(mur.project, {"f": "", "g": "", ".gitignore": "*.gz\n"})
    job = done(either_server, GIT_WORK, project)
    assert "heads/side" in either_server.text
    log = git(project, "log", "--format=%an: %s", job["branch"]).splitlines()
    assert log == [f"mur-mcp: Changes from {job['branch']}", "Job: Second", "Job: First", "Test: Start"]
    assert git(project, "diff", "--name-only", f"{job['branch']}~", job["branch"]).split() == ["f", "late.gz"]
    refs = kept_refs(project)
    assert git(project, "show", f"{refs['heads']}:s", f"{refs['stash/']}:g").split() == ["side", "stashed"]
    assert "tags" in refs
    assert git(project, "branch", "--list", "side") == git(project, "tag") == ""
    git(project, "fsck", "--strict")
    assert apply(either_server, job)["files"] == ["a", "f", "late.gz", "out.gz"]


def test_a_copys_commits_reach_the_repository_with_its_apply(server, mur):
    project = repository(mur.project, {"f": "", "g": "", ".gitignore": "*.gz\n"})
    job = done(server, GIT_WORK, project, "copy")
    assert kept_refs(project) == {}
    apply(server, job)
    (main,) = git(project, "for-each-ref", "--format=%(refname)", "refs/mur-mcp/*/*/heads/main").split()
    assert git(project, "log", "--format=%s", main).split() == ["Second", "First", "Start"]
    assert git(project, "log", "--format=%s") == "Start"
    git(project, "fsck", "--strict")


def test_a_resumed_job_and_a_follower_go_on_from_its_commits(either_server, mur):
    project = repository(mur.project, {"f": ""})
    commit = f"{AS_JOB}; echo line >> f; git commit -qam $(wc -l < f); touch loose"
    jobs = [{"name": "a", "description": commit}, {"description": commit, "after": ["a"]}]
    run_id = either_server.run(*jobs, cwd=project, isolation="worktree")["run_id"]
    either_server.resume(run_id, job=1)
    branch = either_server.all_jobs(run_id)[1]["branch"]
    assert git(project, "log", "--format=%s", f"{branch}~").split() == ["3", "2", "1", "Start"]


def test_new_ignored_files_come_but_never_over_the_users_and_builds_are_named(either_server, mur):
    server, ignores = either_server, "*.gz\n*.log\n.env\ndist/\nresults/\nnode_modules/\n"
    project = repository(mur.project, {"data.csv": "rows\n", "lock": "1\n", ".gitignore": ignores})
    write(project, {".env": "mine\n", **large("results"), **large("node_modules")})
    task = "gzip data.csv; mkdir dist; echo job | tee run.log .env dist/x results/new node_modules/new lock"
    job = done(server, task, project, "copy")
    assert "node_modules/ changed in the copy only" in server.text
    write(project, {"run.log": "mine\n", "data.csv.gz": "mine\n"})
    assert "conflict in 'data.csv.gz'" in refused_apply(server, job)
    (project / "data.csv.gz").unlink()
    before, applied = tree(project), apply(server, job)
    assert applied["files"] == ["data.csv", "data.csv.gz", "lock", "results/new"]
    assert ".env, dist/, node_modules/, run.log" in " ".join(applied["warnings"])
    assert "yours is behind" in " ".join(applied["warnings"])
    assert subprocess.check_output(["zcat", project / "data.csv.gz"]) == b"rows\n"
    assert apply(server, job, paths=["dist", ".env"])["files"] == [".env", "dist/x"]
    undo(server, job)
    assert (tree(project), state_of(server, job)) == (before, "undone")


@pytest.mark.parametrize(
    ("task", "lost"),
    [
        ("git stash -q; sed -i s/9/job/ f", "'f'"),
        ("git stash -qu", "'f', 'new'"),
        ("git clean -qf", "'new'"),
        (
            "git stash -q; touch x; git stash pop -q; sed -i s/9/job/ f; mv new moved; echo more >> moved",
            None,
        ),
    ],
)
def test_dropping_the_users_uncommitted_work_is_a_conflict(server, mur, task, lost):
    project = write(
        repository(mur.project, {"f": LINES}), {"f": LINES.replace("1", "user"), "new": LINES * 2}
    )
    job, before = done(server, f"{AS_JOB}; {task}", project, "copy"), tree(project)
    if lost:
        assert f"conflict in {lost}, between your uncommitted work" in refused_apply(server, job)
        assert tree(project) == before
    assert apply(server, job, **{"paths": ["."]} if lost else {})["files"]
    undo(server, job)
    assert tree(project) == before


def test_a_large_ignored_folder_can_be_removed_and_made_again(either_server, mur):
    project = write(repository(mur.project, {".gitignore": ".venv/\n"}), large(".venv"))
    first = {"name": "a", "description": "rm -rf .venv && mkdir .venv && touch .venv/fresh"}
    status = either_server.run(
        first, {"description": "ls .venv", "after": ["a"]}, cwd=project, isolation="copy"
    )
    assert either_server.all_jobs(status["run_id"])[1]["output"] == "fresh\n"
    assert os.listdir(project / ".venv") == ["bulk"]


def test_an_apply_keeps_a_files_owner_and_attributes_and_a_spare_copy_keeps_no_jobs(server, mur):
    project = write(mur.project, {"d/f": "1\n", "g": ""})
    os.setxattr(project / "d/f", "user.label", b"mine")
    if os.geteuid() == 0:
        os.chown(project / "d/f", 1234, 1234)
    owner = (project / "d/f").stat()[4:6]
    mark = "import os; [os.setxattr(path, 'user.job', b'1') for path in ('.', 'd', 'g')]"
    done(server, f'{sys.executable} -c "{mark}"; chmod 2777 . d', project, "copy")
    look = "import os; print(*[os.listxattr(path) for path in ('.', 'd', 'g')])"
    job = done(server, f'{sys.executable} -c "{look}"; stat -c %a . d; echo 2 > d/f', project, "copy")
    assert job["output"].split() == ["[]", "[]", "[]", "755", "755"]
    apply(server, job)
    assert (project / "d/f").read_text() == "2\n"
    assert (os.getxattr(project / "d/f", "user.label"), (project / "d/f").stat()[4:6]) == (b"mine", owner)


@pytest.mark.parametrize("has_exchange", [True, False])
@pytest.mark.parametrize("saved", ["c", "gone", "new", "d/more"])
def test_an_edit_saved_during_an_apply_stays_and_the_rest_is_put_back(
    server, mur, monkeypatch, saved, has_exchange
):
    project = write(mur.project, {"a": "old", "c": "old", "gone": "old", "d/x": "old", "z": "old"})
    job, expected = (
        done(server, "rm -r gone d; echo job | tee a b c new z", project, "copy"),
        contents(project),
    )
    put = UsersFolder._put

    def put_and_save(self, path, *others, **options):
        put(self, path, *others, **options)
        if path == "a":
            write(project, {saved: "the user's"})

    monkeypatch.setattr(UsersFolder, "_put", put_and_save)
    if not has_exchange:
        monkeypatch.setattr("mur_mcp.workspace.users_folder._RENAME", "none")
    assert "changed at that very moment" in refused_apply(server, job)
    assert (contents(project), state_of(server, job)) == (expected | {saved: b"the user's"}, "unapplied")


@pytest.mark.parametrize("is_slow", [False, True])
def test_an_edit_after_the_handle_stays_out_of_the_snapshot_or_is_named(server, mur, monkeypatch, is_slow):
    project, edited, scan = write(mur.project, {"f": "old\n"}), threading.Event(), Scanner.scan
    if is_slow:
        monkeypatch.setattr(Scanner, "scan", lambda *given: edited.wait(20) and scan(*given))
    run_id = server.start("cat f", cwd=project, isolation="copy")
    write(project, {"f": "new\n"})
    edited.set()
    output = server.wait(run_id)["jobs"][0]["output"]
    assert ("f changed while the snapshot" in server.text) == (output == "new\n")
    assert output == "new\n" or not is_slow
