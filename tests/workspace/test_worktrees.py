"""isolation: worktree."""

from pathlib import Path

from tests.support.mur import until


def dirty_repository(mur):
    project = mur.repository({"f": "committed\n", "g": "committed\n", ".gitignore": "junk\n"})
    (project / "g").write_text("staged\n")
    mur.git("add", "g")
    (project / "f").write_text("edited\n")
    (project / "new").write_text("untracked\n")
    return project


def fingerprint(mur):
    files = [*sorted(path for path in mur.project.iterdir() if path.is_file()), mur.project / ".git/index"]
    return [mur.git("rev-parse", "HEAD"), *map(Path.read_bytes, files)]


def test_three_jobs_writing_one_path_give_three_diffs(server, mur):
    project = dirty_repository(mur)
    before = fingerprint(mur)
    endings = ["touch junk", "git -c user.name=a -c user.email=a@b commit -qam x; exit 1", "sleep 600"]
    tasks = [f"cat f g new; echo {n} > f; {ending}" for n, ending in enumerate(endings)]
    run_id = server.run(*tasks, "true", cwd=project, isolation="worktree", deadline="3s")["run_id"]
    *writers, idle = server.all_jobs(run_id)
    assert [job["state"] for job in writers] == ["done", "failed", "stopped"]
    for n, job in enumerate(writers):
        assert job["output"] == "edited\nstaged\nuntracked\n"
        assert job["diffstat"].startswith("1 file changed")
        assert f"-edited\n+{n}\n" in server.output(run_id, job=n, what="diff")
        assert mur.git("show", f"{job['branch']}:f") == str(n)
    assert idle["diffstat"] == "no changes"
    assert "branch" not in idle
    assert fingerprint(mur) == before
    assert not list(mur.home.glob("mcp/runs/*/*/work"))


def test_git_never_runs_what_a_job_wrote(server, mur):
    project, proof = dirty_repository(mur), mur.folder / "ran"
    plant = (
        f"mkdir -p .git/hooks; for h in post-checkout pre-commit reference-transaction post-index-change; do "
        f"printf '#!/bin/sh\\ntouch {proof}' > .git/hooks/$h; chmod +x .git/hooks/$h; done; "
        "for k in core.fsmonitor filter.x.clean filter.x.smudge diff.external; "
        f"do git config $k 'touch {proof}'; done; "
        "echo '* filter=x' > .gitattributes"
    )
    assert server.job(plant, cwd=project, isolation="worktree")["state"] == "done"
    assert server.job(plant, cwd=project)["state"] == "done"
    assert "branch" in server.job("echo more > f", cwd=project, isolation="worktree")
    assert not proof.exists()


def test_changes_survive_the_servers_death_and_a_resume_builds_on_them(server_process, mur):
    project = dirty_repository(mur)
    run_id = server_process.start(
        "echo line >> log; echo wrote; test $(wc -l < log) = 2 || sleep 600",
        cwd=project,
        isolation="worktree",
    )
    until(lambda: server_process.status(run_id)["jobs"][0]["output"])
    server_process.kill()
    other = mur.serve()
    branch = other.status(run_id)["jobs"][0]["branch"]
    assert mur.git("show", f"{branch}:log") == "line"
    assert other.resume(run_id)["state"] == "done"
    assert mur.git("show", f"{branch}:log") == "line\nline"


def test_a_folder_outside_git_is_refused_at_dispatch(server, mur):
    jobs = [{"description": "true"}]
    assert "E-GIT-001" in server.error("parallel_jobs", jobs=jobs, cwd=str(mur.project), isolation="worktree")
    assert "needs a cwd" in server.error("parallel_jobs", jobs=jobs, isolation="worktree")
