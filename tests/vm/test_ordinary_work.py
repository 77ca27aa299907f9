"""The lines of ordinary work whose programs the guest has, on its older kernel."""

import os

import pytest

from tests.support import ordinary_work as work

pytestmark = [
    pytest.mark.vm,
    pytest.mark.skipif(not os.environ.get("MUR_TEST_GUEST"), reason="run it with make test-vm"),
]


def test_ordinary_work_passes_in_a_plain_shell_and_as_a_job(mur):
    lines = {name: line for name, line in work.LINES.items() if line.in_guest}
    env = {"HOME": str(work.make_home(mur.folder / "control")), "PATH": os.environ["PATH"]}
    for name, line in lines.items():
        control = work.in_a_plain_shell(
            work.prepared(line), work.make_project(mur.folder / "shell" / name), env
        )
        assert control.returncode == 0, (name, control.stderr)
    server = mur.serve(env={"HOME": str(work.make_home(mur.folder / "user"))})
    for backend in ("namespaces", "landlock"):
        mur.configure(host={"sandbox": backend, "allow_no_cgroup": True})
        tasks = [
            {"description": work.prepared(line), "cwd": str(work.make_project(mur.folder / backend / name))}
            for name, line in lines.items()
        ]
        run_id = server.run(*tasks, max_concurrency=2)["run_id"]
        for line, job in zip(lines.values(), server.all_jobs(run_id), strict=True):
            work.check_job(line, backend, job)
