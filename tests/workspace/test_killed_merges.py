"""An apply or an undo that is killed at any step loses nothing, says so, and can be finished or reversed."""

import itertools
import os
import signal
import subprocess
import sys

import pytest

from tests.support.projects import apply, done, modes_and_contents, state_of, undo, write

LINES = "".join(f"{number}\n" for number in range(1, 10))
# Forks once for each line that it is given, so that the program is loaded only once.
DIES_AT_STEP = """
import os, sys
import mur_mcp.cli.app, mur_mcp.runs.supervisor, mur_mcp.workspace.applying
from mur_mcp.cli.entry import main
def watch(event, arguments):
    global steps
    writes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.chmod")
    if writes and "users_folder" in "".join(sys._getframe(n).f_code.co_filename for n in (1, 2)):
        if (steps := steps - 1) < 0:
            os.kill(os.getpid(), 9)
for line in sys.stdin:
    steps, *sys.argv[1:] = line.split()
    if not os.fork():
        steps = int(steps)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.addaudithook(watch)
        main()
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
TASK = "sed -i s/1/new/ a; mv moved/x y; rmdir moved; rm -r c d; mkdir c; echo new | tee c/x d; ln -s a link"
TASK += "; chmod u+s,+t bits bits/x; chmod 0 y bits/x bits c/x c"


@pytest.mark.parametrize(
    ("isolation", "verb", "stride"),
    [
        ("copy", "apply", 5),
        *(
            pytest.param(*case, 1, marks=pytest.mark.soak)
            for case in itertools.product(("copy", "none"), ("apply", "undo"))
        ),
    ],
)
def test_a_merge_is_killed_at_every_step(server, mur, isolation, verb, stride):
    project = write(mur.project, {"a": LINES, "moved/x": "moved\n", "c": "file\n", "d/x": "in a folder\n"})
    job = done(server, TASK, write(project, {"bits/x": ""}), isolation)
    apply(server, job)
    write(project, {"a": (project / "a").read_text().replace("9", "user")})
    ends = {"apply": modes_and_contents(project)}
    undo(server, job)
    ends["undo"], moves = modes_and_contents(project), {"apply": apply, "undo": undo}
    other = "undo" if verb == "apply" else "apply"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", DIES_AT_STEP], env=mur.env, **pipes) as killer:
        for step in itertools.count(0, stride):
            moves[other](server, job)
            print(step, verb, job["run_id"], "--job", 0, file=killer.stdin)
            if (status := int(killer.stdout.readline())) == 0:
                break
            assert status == -signal.SIGKILL
            assert state_of(server, job) == "half done"
            assert os.path.exists(project / "y") or os.path.exists(project / "moved/x")
            assert "user" in (project / "a").read_text()
            for move in (verb, other) if step // stride % 2 else (other, verb):
                moves[move](server, job)
                assert modes_and_contents(project) == ends[move], (step, move)
    assert step > 15
    assert modes_and_contents(project) == ends[verb]
