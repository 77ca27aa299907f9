"""The branch of `isolation: worktree`, under git's settings, and when it cannot be made."""

import time

import pytest

from tests.support.mur import new_marker, processes_with, until
from tests.support.projects import apply, commit_all, done, git, on_branch, repository, write

ROT13 = "tr a-zA-Z n-za-mN-ZA-M"


def filtered_repository(folder, command=ROT13):
    repository(folder, {".gitattributes": "secret* filter=hide\n", "f": "1\n", "hide.sh": ROT13})
    git(folder, "config", "filter.hide.clean", command)
    git(folder, "config", "filter.hide.smudge", command)
    return commit_all(write(folder, {"secret": "plain\n"}))


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_a_sparse_checkout_loses_nothing(server, mur, index):
    project = repository(mur.project, {"src/a": "1\n", "docs/b": "1\n", "top": "1\n"})
    git(project, "sparse-checkout", "set", index, "src")
    job = done(server, "test ! -e docs && echo 2 > src/a", write(project, {"top": "dirty\n"}))
    assert on_branch(project, job) == ["M\tsrc/a", "M\ttop"]
    job = done(server, "git sparse-checkout set docs && test ! -e src && echo 2 > docs/b", project)
    assert on_branch(project, job) == ["M\tdocs/b", "M\ttop"]


def test_the_users_filter_runs_and_the_jobs_version_of_it_does_not(server, mur):
    project = filtered_repository(mur.project, "sh ./hide.sh")
    job = done(server, "echo cat > hide.sh; echo more >> secret; echo new > secret2", project)
    assert git(project, "show", f"{job['branch']}:secret", f"{job['branch']}:secret2") == "cynva\nzber\narj"
    assert "+more" in server.output(job["run_id"], job=0, what="diff")


@pytest.mark.parametrize(
    "plant",
    [
        "git config filter.hide.clean 'touch PROOF; cat'",
        "git config filter.hide.process 'touch PROOF'",
        "git config --remove-section filter.hide",
        "git config -f .git/more filter.hide.clean 'touch PROOF; cat'; git config include.path more",
        "git config extensions.worktreeConfig true; git config --worktree filter.hide.clean 'touch PROOF'",
    ],
)
def test_the_users_filter_outlives_a_jobs_tampering(server, mur, plant):
    project, proof = filtered_repository(mur.project), mur.folder / "ran"
    done(server, plant.replace("PROOF", str(proof)), project, "none")
    assert "held back" in server.text
    git(project, "config", "user.name", "A later write of the user's")
    job = done(server, "echo more > secret", write(project, {"secret2": "dirty\n"}))
    assert not proof.exists()
    assert git(project, "cat-file", "blob", f"{job['branch']}:secret") == "zber"


@pytest.mark.parametrize(("cwd", "inside"), [("outer", "project"), ("outer/project/sub", ".")])
def test_a_filter_planted_from_another_folder_does_not_run(server, mur, cwd, inside):
    project = repository(mur.folder / "outer/project", {"sub/f": "", ".gitattributes": "* filter=x\n"})
    plant = f"git -C {inside} config filter.x.clean 'touch {mur.folder}/ran; cat'"
    done(server, plant, mur.folder / cwd, "none")
    done(server, "echo 1 > f", project)
    assert not (mur.folder / "ran").exists()
    git(project, "config", "filter.x.clean", f"touch {mur.folder}/ran;  cat")
    done(server, "echo 1 > f", project)
    assert (mur.folder / "ran").exists()


def test_a_filter_planted_under_a_server_that_died_does_not_run(server_process, mur):
    project = repository(mur.project, {"f": "", ".gitattributes": "* filter=x\n"})
    plant = f"git config filter.x.clean 'touch {mur.folder}/ran; cat'; echo planted; sleep 600"
    run_id = server_process.start(plant, cwd=project)
    until(lambda: server_process.status(run_id)["jobs"][0]["output"])
    server_process.kill()
    assert "branch" in done(mur.serve(), "echo 1 > f", project)
    assert not (mur.folder / "ran").exists()


def test_hooks_planted_from_a_subfolder_are_flagged(server, mur):
    project = repository(mur.project, {"sub/f": ""})
    status = server.run("echo true > ../.git/hooks/pre-commit", cwd=project / "sub")
    assert "hooks/pre-commit" in " ".join(status["warnings"])


def test_changes_in_a_submodule_are_kept(either_server, mur):
    library = repository(mur.folder / "library", {"lib.c": "1\n"})
    project = repository(mur.project, {"f": ""})
    git(project, "submodule", "add", "-q", library, "vendor")
    job = done(either_server, "echo 2 > vendor/lib.c", commit_all(project))
    assert on_branch(project, job) == ["M\tvendor"]
    pointer = git(project, "rev-parse", f"{job['branch']}:vendor")
    assert git(project / "vendor", "rev-parse", job["branch"]) == pointer
    assert git(project / "vendor", "show", f"{pointer}:lib.c") == "2"
    apply(either_server, job)
    assert (project / "vendor/lib.c").read_text() == "2\n"


def test_a_repository_with_no_commit_and_one_that_a_job_makes(server, mur):
    git(write(mur.project, {"f": "1\n"}), "init", "-q")
    job = done(server, "git init -q inner; echo 2 > inner/g", mur.project)
    assert git(mur.project, "ls-tree", "-r", "--name-only", job["branch"]).split() == ["f", "inner/g"]


def test_a_resume_does_not_move_a_branch_that_is_checked_out(server, mur):
    project = repository(mur.project, {"f": ""})
    job = done(server, "echo line >> f", project)
    git(project, "checkout", "-q", job["branch"])
    head = git(project, "rev-parse", "HEAD")
    again = server.resume(job["run_id"], job=0)["jobs"][0]
    assert git(project, "rev-parse", "HEAD") == head
    assert git(project, "status", "--short") == ""
    assert git(project, "show", f"{again['branch']}:f") == "line\nline"


def test_a_prune_meanwhile_loses_nothing(server, mur):
    project = write(repository(mur.project, {"f": ""}), {"untracked": "the user's\n"})
    run_id = server.start("echo 1 > f; echo wrote; sleep 600", cwd=project, isolation="worktree")
    until(lambda: server.status(run_id)["jobs"][0]["output"])
    git(project, "gc", "-q", "--prune=now")
    server.call("mur_job_cancel", run_id=run_id)
    assert on_branch(project, server.wait(run_id)["jobs"][0]) == ["M\tf", "A\tuntracked"]
    git(project, "fsck")


def test_an_unreadable_file_is_saved(either_server, mur):
    project = repository(mur.project, {"f": ""})
    job = done(either_server, "mkdir d; echo kept > d/g; chmod 0 d/g d", project)
    assert git(project, "show", f"{job['branch']}:d/g") == "kept"


def test_work_that_cannot_be_saved_fails_the_job_and_is_kept(server, mur):
    project = repository(mur.project, {"f": ""})
    git(project, "branch", "mur-mcp")
    job = server.job("echo work > f", cwd=project, isolation="worktree")
    assert job["state"] == "failed"
    assert "'refs/heads/mur-mcp' exists" in job["error"]
    assert mur.cli("gc", "--keep", "0", "--json")["removed"] == 0
    apply(server, job)
    assert (project / "f").read_text() == "work\n"
    git(project, "branch", "-D", "mur-mcp")
    until(lambda: mur.cli("gc", "--keep", "0", "--json")["removed"] == 1)
    assert git(project, "show", git(project, "branch", "--list", "mur-mcp/*") + ":f") == "work"


def test_a_failing_filter_fails_the_job_and_stores_no_plain_text(server, mur):
    project = filtered_repository(
        mur.project, f"case %f in secret) {ROT13};; *) echo locked >&2; false;; esac"
    )
    job = server.job("echo plain > secret2", cwd=project, isolation="worktree")
    assert job["state"] == "failed"
    assert "locked" in job["error"]
    assert git(project, "branch", "--list", "mur-mcp/*") == ""


def test_a_slow_git_holds_up_neither_a_deadline_nor_other_jobs(server, mur):
    project, marker = filtered_repository(mur.project), new_marker()
    git(project, "config", "filter.hide.clean", f"sleep {marker}")
    write(project, {"secret": "dirty\n"})
    slow = server.start(*["true"] * 20, cwd=project, isolation="worktree", max_concurrency=20)
    until(lambda: processes_with(marker))
    done(server, "true", repository(mur.folder / "other", {"f": ""}))
    started = time.monotonic()
    assert server.job("true", cwd=project, isolation="worktree", deadline="1s")["stop_reason"] == "deadline"
    assert time.monotonic() - started < 5
    assert server.call("mur_job_cancel", run_id=slow)["counts"] == {"stopped": 20}
    until(lambda: not processes_with(marker))
