"""Jobs with `after` start from the changes of the jobs that they follow."""

from tests.support.projects import apply, git, large, on_branch, repository, write

LINES = "".join(f"{number}\n" for number in range(1, 10))


def run_graph(server, project, isolation="worktree", **jobs):
    """Each job is a command, or a command and the names that it follows."""
    tasks = [
        {"name": name, "description": job}
        if isinstance(job, str)
        else {"name": name, "description": job[0], "after": job[1:]}
        for name, job in jobs.items()
    ]
    run_id = server.run(*tasks, cwd=project, isolation=isolation)["run_id"]
    return {name: job | {"run_id": run_id} for name, job in zip(jobs, server.all_jobs(run_id), strict=True)}


def test_a_follower_gets_the_sources_and_the_build(either_server, mur):
    project = repository(mur.project, {"f": "1\n", "g": "", ".gitignore": "dist/\ndeps/\n"})
    write(project, {"deps/old": "", **large("deps")})
    jobs = run_graph(
        either_server,
        project,
        build="echo 2 > f; rm g deps/old; mkdir dist; echo built > dist/x; echo added > deps/new",
        test=["cat f dist/x deps/new; ls . deps; touch report", "build"],
    )
    assert jobs["test"]["output"].split() == [
        "2",
        "built",
        "added",
        ".:",
        "deps",
        "dist",
        "f",
        "deps:",
        "bulk",
        "new",
    ]
    assert on_branch(project, jobs["test"]) == ["M\tf", "D\tg", "A\treport"]


def test_branches_of_a_diamond_are_merged_from_where_they_parted(server, mur):
    project = write(mur.project, {"f": LINES, "d/x": ""})
    jobs = run_graph(
        server,
        project,
        "copy",
        first="sed -i s/1/first/ f",
        left=["sed -i s/first/left/ f; rm -r d", "first"],
        right=["sed -i s/9/right/ f; touch d/y", "first"],
        last=["cat f; ls d", "left", "right"],
    )
    merged = LINES.replace("1", "left").replace("9", "right")
    assert jobs["last"]["output"] == f"{merged}y\n"
    apply(server, jobs["first"])
    apply(server, jobs["last"])
    assert (project / "f").read_text() == merged


def test_a_conflict_fails_the_follower_and_names_the_files(server, mur):
    project = repository(mur.project, {"f": "", "g": "", ".gitignore": "log\n"})
    jobs = run_graph(
        server, project, a="echo a | tee f g log", b="echo b | tee f g log", c=["echo ran", "a", "b"]
    )
    assert jobs["c"]["state"] == "failed"
    assert "conflict in 'f', 'g', between" in jobs["c"]["error"]
    assert "ran" not in jobs["c"]["output"]


def test_a_rerun_follower_gets_what_its_leader_did_since(server, mur):
    project = repository(mur.project, {"f": ""})
    jobs = run_graph(server, project, agent="echo line >> f", tests=["test $(wc -l < f) = 2", "agent"])
    assert jobs["tests"]["state"] == "failed"
    server.resume(run_id := jobs["agent"]["run_id"], job=0)
    assert server.resume(run_id, job=1)["state"] == "done"
    assert git(project, "show", f"{server.all_jobs(run_id)[1]['branch']}:f") == "line\nline"
