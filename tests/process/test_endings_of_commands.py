"""What a command leaves at work when it exits, and limits that it cannot live with."""

import gzip
import os
import time
from unittest import mock

import pytest

from tests.support.mur import new_marker, processes_with, until


def test_writers_finish_and_servers_are_not_waited_for(mur):
    mur.configure(runs={"stop_grace": 600})
    server = mur.serve()
    status = server.run(
        "seq 50000 | tee >(sleep 0.3; sort | gzip > a.gz) >(gzip > b.gz) > /dev/null",
        "exec > >(sleep 0.3; cat); echo late",
        "sleep 600 | cat & sleep 600 &",
        "echo x > >(cat > /dev/null; exec <&-; for ((n = 0; n < 100000; n++)); do :; done; echo last > c)",
        cwd=mur.project,
    )
    assert status["counts"] == {"done": 4}
    assert (mur.project / "c").read_text() == "last\n"
    for name in ("a.gz", "b.gz"):
        assert len(gzip.decompress((mur.project / name).read_bytes()).split()) == 50000
    assert status["jobs"][1]["output"] == "late\n"
    assert [job.get("killed_leftovers") for job in status["jobs"]] == [None, None, 3, None]


def test_a_writer_that_outlasts_the_grace_is_named(mur):
    mur.configure(runs={"stop_grace": 0.1})
    job = mur.serve().job("echo x > >(sleep 600; cat > f)")
    assert job["killed_leftovers"]
    assert "may be incomplete. Raise runs.stop_grace" in job["advice"]


@pytest.mark.parametrize("traps", ["", "trap '' TERM"])
def test_no_part_of_a_stopped_job_goes_on_when_another_dies(mur, traps):
    def kill_and_be_preempted(*arguments, kill=os.kill):
        kill(*arguments)
        time.sleep(0.03)

    mur.configure(runs={"stop_grace": 0.1})
    server, marker = mur.serve(), new_marker()
    task = f"{traps}\nsleep {marker} | (sleep {marker} & read; : > reader); : > after"
    run_id = server.start(task, cwd=mur.project)
    until(lambda: len(processes_with(marker)) == 2)
    with mock.patch("os.kill", kill_and_be_preempted):
        server.call("mur_job_cancel", run_id=run_id)
    assert (os.listdir(mur.project), server.output(run_id)) == ([], "")

    server.job(task.replace(marker, "0"), cwd=mur.project)
    assert sorted(os.listdir(mur.project)) == ["after", "reader"]
