"""What an isolated job sees, and the reuse of its copy."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.mur import until
from tests.support.projects import (
    AS_JOB,
    commit_all,
    done,
    git,
    large,
    on_branch,
    repository,
    serve_on,
    tree,
    write,
)


def spares(mur):
    return list(mur.home.glob("mcp/projects/*/spares/*"))


def test_a_job_sees_the_project_as_it_is(either_server, back_end, mur):
    library = repository(mur.folder / "library", {"lib.c": "library\n"})
    project = repository(mur.project, {"src/a": "committed\n", ".gitignore": "deps/\n.env\nsmall/\n"})
    git(project, "submodule", "add", "-q", library, "vendor")
    git(commit_all(project, "Add the library"), "tag", "v1")
    write(project, {"src/a": "dirty\n", "new": "untracked\n", ".env": "ignored\n", "small/x": "small\n"})
    write(project, {"deps/x": "dependency\n", **large("deps")})
    look = "cat src/a new .env small/x deps/x vendor/lib.c; git describe --tags; git log --format=%s main"
    look += "; git status --short; git -C vendor log --format=%s"
    in_place = subprocess.check_output(look, shell=True, cwd=project, text=True)
    *seen, cwd = done(either_server, f"{look}; pwd -P", project)["output"].splitlines()
    assert seen == in_place.splitlines()
    assert (cwd == str(project)) == (back_end == "namespaces")


def test_its_writes_are_its_own(either_server, mur):
    project = repository(mur.project, {"src/a": "1\n", ".gitignore": "deps/\ndist/\n"})
    write(project, {"dist/old": "", **large("deps")})
    before, refs = tree(project), git(project, "for-each-ref")
    rename = f'{sys.executable} -c \'import os; os.rename("src", "lib")\''
    commit = "git add -A && git -c user.name=a -c user.email=a@b commit -qm x && git tag mine"
    job = done(either_server, f"{rename} && rm -r dist && echo 1 > deps/new && {commit}", project, "copy")
    assert tree(project) == before
    assert git(project, "for-each-ref") == refs
    assert "branch" not in job
    assert job["ignored"] == "deps/"
    assert "rename to lib/a" in either_server.output(job["run_id"], job=0, what="diff")


def test_sources_are_a_snapshot_for_every_job_of_a_run(either_server, mur):
    project = repository(mur.project, {"f": "old\n"})
    tasks = ["echo started; sleep 600", "cat f; ls"]
    run_id = either_server.start(*tasks, cwd=project, isolation="worktree", max_concurrency=1)
    until(lambda: either_server.all_jobs(run_id)[0]["output"])
    write(project, {"f": "new\n", "g": ""})
    either_server.call("mur_job_cancel", run_id=run_id, job=0)
    either_server.wait(run_id)
    assert either_server.all_jobs(run_id)[1]["output"] == "old\nf\n"
    assert done(either_server, "cat f; ls", project)["output"] == "new\nf\ng\n"


def test_a_copy_is_reused_with_nothing_left_of_the_last_job(either_server, mur):
    files = {
        "kept": "",
        "edited": "aaa",
        "gone": "",
        "d/x": "",
        "e/x": "",
        "mode": "",
        ".gitignore": "junk/\n",
    }
    project = repository(mur.project, files)
    look = "find . -path ./.git -prune -o -printf '%p %M\\n' | sort; cat edited; git tag; stat -c %i kept"
    first = done(either_server, look, project)["output"]
    mess = (
        "touch -r edited $TMPDIR/t; printf bbb > edited; touch -r $TMPDIR/t edited; rm gone; "
        "rm -r d; ln -s / d; "
        "chmod +x mode; mkdir -p junk/a; touch junk/a/b; mkfifo pipe; git tag left; chmod 0 e junk/a/b junk/a"
    )
    assert "edited" in either_server.output(done(either_server, mess, project)["run_id"], job=0, what="diff")
    assert done(either_server, look, project)["output"] == first
    assert len(spares(mur)) == 1


def test_spare_copies_stay_within_their_bound_and_go_with_their_project(mur):
    server = serve_on(mur, "auto", spare_copies_max_bytes=3_500_000)
    project = write(mur.project, {"data": os.urandom(1_000_000)})
    run_id = server.start(*["echo started; sleep 600"] * 4, cwd=project, isolation="copy")
    until(lambda: all(job["output"] for job in server.all_jobs(run_id)))
    server.call("mur_job_cancel", run_id=run_id)
    server.wait(run_id)
    assert len(spares(mur)) == 2
    mur.cli("gc", "--keep", "0")
    assert done(server, "wc -c < data", project, "copy")["output"] == "1000000\n"
    mur.configure(host=mur._settings["host"] | {"spare_copies_max_bytes": 1})
    mur.cli("gc", "--keep", "0")
    assert [path for path in (mur.home / "mcp/projects").iterdir() if path.is_dir()] == []


def test_a_linked_worktree_and_a_subfolder_have_a_git_of_their_own(either_server, mur):
    main, linked = repository(mur.project, {"sub/f": "1\n"}), mur.folder / "linked"
    git(main, "worktree", "add", "-qb", "side", linked)
    commit = "git -c user.name=a -c user.email=a@b commit -qam mine"
    job = done(
        either_server, f"echo 2 > f; {commit}; git branch --show-current; git status -s", linked / "sub"
    )
    assert job["output"] == "side\n"
    assert git(main, "log", "--format=%s", "side") == "Start"
    assert git(main, "show", f"{job['branch']}:sub/f") == "2"


def test_a_job_cannot_pass_on_the_originals_sources(mur):
    project = repository(mur.project, {"f": "original\n"})
    server = serve_on(mur, "landlock")
    assert server.job(f"cat {project}/f", cwd=project)["state"] == "done"
    job = server.job(f"cat {project}/f", cwd=project, isolation="copy")
    assert job["state"] == "failed"
    assert "is closed to it" in server.text


def test_an_editable_install_imports_the_copy(either_server, mur):
    project = repository(mur.project, {"src/app.py": "WORD = 'original'\n", ".gitignore": ".venv\n*.pyc\n"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (packages,) = project.glob(".venv/lib/*/site-packages")
    write(packages, {"app.pth": f"{project}/src\n", "dependency/__init__.py": "WORD = 'dependency'\n"})
    code = "import app, dependency; print(app.WORD, dependency.WORD)"
    job = done(either_server, f"echo \"WORD = 'copy'\" > src/app.py; .venv/bin/python -c '{code}'", project)
    assert job["output"] == "copy dependency\n"


def test_what_is_denied_in_the_project_is_denied_in_its_copy(either_server, mur):
    project = write(repository(mur.project, {".gitignore": ".env\n"}), {".env": "secret\n"})
    capsule = mur.shell(filesystem={"deny": [str(project / ".env")]})
    assert done(either_server, "cat .env", project)["output"] == "secret\n"
    assert (
        "secret" not in either_server.job("cat .env", cwd=project, isolation="copy", agent=capsule)["output"]
    )


@pytest.mark.parametrize("commits", [False, True])
def test_what_is_denied_stays_out_of_the_repository_and_off_the_branch(either_server, mur, commits):
    def objects():
        return git(project, "cat-file", "--batch-all-objects", "--batch")

    project = repository(mur.project, {"keys/tracked": "old\n", "src/f": ""})
    write(project, {"keys/tracked": "canary\n", "keys/new": "canary, untracked\n", "src/mine": "open\n"})
    line = f"{AS_JOB}; git cat-file --batch-all-objects --batch | grep -ac canary || true; echo 1 > src/f"
    line += "; git commit -qm job src/f" * commits
    job = done(either_server, line, project, agent=mur.shell(filesystem={"deny": ["keys/"]}))
    assert job["output"].startswith("0\n")
    assert on_branch(project, job) == ["M\tsrc/f", "A\tsrc/mine"]
    assert "canary" not in objects()
    done(either_server, line, project)
    assert "canary" in objects()


def test_a_project_that_holds_the_store_is_copied_without_it(mur):
    repository(mur.project, {"f": "1\n"})
    mur.home = mur.home.rename(mur.project / "store")
    mur.env["MUR_HOME"] = str(mur.home)
    job = done(mur.serve(), "ls; echo 2 > f", mur.project)
    assert job["output"] == "f\n"
    assert git(mur.project, "diff", "--name-only", "HEAD", job["branch"]) == "f"


def test_ignored_folders_are_found_beneath_untracked_ones(server, mur):
    project = write(mur.project, {"web/app/index.js": "", "web/.gitignore": "*.log\n", "web/app/a.log": ""})
    write(project, large("web/app/node_modules"))
    job = done(server, "cd web/app; touch node_modules/x; echo 1 | tee a.log index.js", project, "copy")
    assert job["ignored"] == "web/app/a.log, web/app/node_modules/"
    assert job["diffstat"] == "1 file changed, 1 insertion(+)"


def test_a_project_that_would_fill_the_disk_is_refused_at_once(server, mur):
    with (mur.project / "sparse").open("wb") as file:
        file.truncate(shutil.disk_usage(mur.home).free)
    assert (
        "too large to copy" in server.job("true", cwd=mur.project, isolation="copy", deadline="5s")["error"]
    )
