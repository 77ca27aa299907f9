"""A job in place cannot plant what git later runs as the user, and everyday git works as ever."""

import os

import pytest

from tests.support.mur import Gate, until
from tests.support.projects import AS_JOB, commit_all, done, git, refused_apply, repository, serve_on, write

HOOK = "printf '#!/bin/sh\\ntouch PROOF\\n' > {0}; chmod +x {0}"
MONITOR = "core.fsmonitor 'touch PROOF; false'"
PLANTS = {
    "hook": HOOK.format(".git/hooks/post-commit"),
    "fsmonitor": f"git config {MONITOR}",
    "hooks path": f"mkdir h; {HOOK.format('h/post-commit')}; git config core.hooksPath h",
    "commondir": f"cp -rL .git e; git config -f e/config {MONITOR}; echo ../e > .git/commondir",
    "worktree config": f"git config extensions.worktreeConfig true; git config --worktree {MONITOR}",
    "included file": f"git config -f shared.cfg {MONITOR}",
    "submodule": f"git -C vendor config {MONITOR}",
    "new repository": "git init -q n; git -C n commit -q --allow-empty -m x; git add n; "
    f"git -C n config {MONITOR}",
}


def project_with_a_submodule(mur):
    library, project = (
        repository(mur.folder / "library", {"lib": ""}),
        repository(mur.project, {"shared.cfg": ""}),
    )
    git(project, "submodule", "add", "-q", library, "vendor")
    git(project, "config", "include.path", "../shared.cfg")
    return commit_all(project)


def use_git(project):
    git(project, "status")
    git(project, "commit", "-q", "--allow-empty", "-m", "The user's")


def test_nothing_that_a_job_plants_runs_as_the_user(either_server, mur):
    project, proof = project_with_a_submodule(mur), mur.folder / "ran"
    for name, plant in PLANTS.items():
        done(either_server, f"{AS_JOB}; " + plant.replace("PROOF", str(proof)), project, "none")
        assert "held back" in either_server.text, name
        proof.unlink(missing_ok=True)
        use_git(project)
        assert not proof.exists(), name


@pytest.mark.parametrize(
    ("plant", "path"), [("hook", ".git/hooks/post-commit"), ("fsmonitor", ".git/config")]
)
def test_what_was_held_back_runs_once_a_person_applies_it(either_server, mur, plant, path):
    project, proof = repository(mur.project, {"f": ""}), mur.folder / "ran"
    job = done(either_server, PLANTS[plant].replace("PROOF", str(proof)), project, "none")
    assert "approv" in refused_apply(either_server, job, paths=[path])
    use_git(project)
    assert not proof.exists()
    mur.cli("apply", job["run_id"], "--job", "0", "--path", path)
    use_git(project)
    assert proof.exists()


def test_everyday_git_works_and_its_settings_stay(either_server, mur):
    origin = repository(mur.folder / "origin", {"f": ""})
    git(origin, "branch", "feature")
    git(mur.project, "clone", "-q", origin, ".")
    git(mur.project, "clone", "-q", "--bare", origin, ".git/stand-in")
    hook = write(mur.project, {".git/hooks/pre-push": "#!/bin/sh\necho scanned\n"}) / ".git/hooks/pre-push"
    hook.chmod(0o755)
    steps = (
        "git checkout -q feature; echo 1 > f; git stash -q; git stash pop -q; git commit -qam x",
        "git branch -m feature renamed; git remote add up https://example.invalid/up.git",
        "git checkout -qb new",
        "git -c url../.git/stand-in.pushInsteadOf=https://example.invalid/up.git push -qu up new",
        "git gc -q; git worktree add -q linked main",
    )
    job = done(either_server, "; ".join((AS_JOB, *steps)), mur.project, "none")
    assert job["output"] == "scanned\n"
    assert "W-RUN-001" not in either_server.text
    settings = git(mur.project, "config", "--local", "--list").splitlines()
    assert {"branch.renamed.merge=refs/heads/feature", "branch.new.remote=up"} <= set(settings)
    assert "remote.up.url=https://example.invalid/up.git" in settings
    assert git(mur.project / "linked", "branch", "--show-current") == "main"
    assert os.access(hook, os.X_OK)


@pytest.mark.parametrize(
    "line",
    ["rm -rf libs/a", "cd libs && rm -r *", "for d in libs; do rm -rf $d; done", "rm -rf $PWD/libs/a/.git"],
)
def test_a_repository_in_the_project_can_be_removed(either_server, mur, line):
    repository(repository(mur.project, {"f": ""}) / "libs/a", {"f": ""})
    done(either_server, line, mur.project, "none")
    assert not (mur.project / "libs/a/.git").exists()


def test_a_removal_lifts_no_other_guard_and_a_hidden_one_is_told_how_to_finish(mur):
    server, project = serve_on(mur, "namespaces"), repository(mur.project, {"clean": "rm -rf a"})
    for name in "ab":
        repository(project / name, {"f": ""})
    plant = f"rm -rf b $UNSET/x; git config {MONITOR}; git -C a config {MONITOR}; echo planted; sleep 600"
    run_id = server.start(plant, cwd=project)
    until(lambda: server.status(run_id)["jobs"][0]["output"])
    assert "fsmonitor" not in git(project, "config", "--list") + git(project / "a", "config", "--list")
    server.call("mur_job_cancel", run_id=run_id)
    assert "the same command now removes it" in server.job("sh clean", cwd=project)["advice"]
    done(server, "sh clean", project, "none")
    assert not (project / "a").exists()


def test_a_job_without_the_mounts_is_not_taken_for_the_user_beside_one_with_them(mur):
    server, project = serve_on(mur, "namespaces"), repository(mur.project, {"f": ""})
    gate = Gate(repository(project / "a", {"f": ""}))
    plant = f"rm -f *; cd a; {PLANTS['hook']}; echo > {gate.path}"
    server.run(f"cd a; {gate.command}", plant, cwd=project)
    assert "a/.git/hooks/post-commit were held back" in server.text
    assert not (project / "a/.git/hooks/post-commit").exists()


def test_a_repository_that_no_guard_watches_is_flagged_and_needs_approval(server, mur):
    project = repository(mur.project, {".gitignore": "out/\n"})
    plant = f"{AS_JOB}; git init -q PLACE; cd PLACE; git commit -qm job --allow-empty; git config {MONITOR}"
    job = done(server, plant.replace("PLACE", "made"), project, "copy")
    assert "made/.git/config would later run unconfined" in refused_apply(server, job, paths=["made"])
    assert not (project / "made").exists()
    mur.cli("apply", job["run_id"], "--path", "made/.git/")
    assert git(project / "made", "log", "--format=%s") == "job"
    done(server, plant.replace("PLACE", "out"), project, "none")
    assert "W-RUN-001]: 'out/.git/config' changed" in server.text


def test_a_repository_that_is_copied_or_made_again_keeps_its_config(either_server, mur):
    inner = repository(repository(mur.project, {"f": ""}) / "a", {"f": ""})
    git(inner, "remote", "add", "origin", "https://example.invalid/a.git")
    settings = git(inner, "config", "--local", "--list")
    done(either_server, "cp -r a b; git -C a init -q", mur.project, "none")
    assert "W-RUN-001" not in either_server.text
    for name in "ab":
        assert git(mur.project / name, "config", "--local", "--list") == settings
    assert not (mur.project / "b/.git/config").is_symlink()


def test_what_a_running_job_planted_is_neither_run_nor_taken_for_the_users(either_server, mur):
    project, proof = repository(mur.project, {"f": "", ".gitattributes": "* filter=x\n"}), mur.folder / "ran"
    plant = f"git config filter.x.clean 'touch {proof}; cat'; echo planted; sleep 600"
    planter = either_server.start(plant, cwd=project)
    until(lambda: either_server.status(planter)["jobs"][0]["output"])
    assert "branch" in done(either_server, "echo 1 > f", project)
    later = either_server.start("echo up; sleep 600", cwd=project)
    until(lambda: either_server.status(later)["jobs"][0]["output"])
    for run_id in (planter, later):
        either_server.call("mur_job_cancel", run_id=run_id)
        either_server.wait(run_id)
    assert "filter.x" not in git(project, "config", "--list")
    assert not proof.exists()
