"""A job that takes permissions away hides nothing from the record or the guard, and can be undone.

Root reads everything, so these say most when `make test-user` runs them as an ordinary user.
"""

import itertools
import os
import random
import shutil
import stat
import subprocess
import sys

import pytest

from tests.support.projects import (
    AS_JOB,
    apply,
    done,
    git,
    modes_and_contents,
    refused_undo,
    repository,
    undo,
    write,
)

FILES = {"f": "1\n", "d/g": "2\n", "d/e/h": "3\n", "d/e/i": "4\n"}
CLOSINGS = [
    "chmod -R 644 .",
    "chmod -R 644 *",
    "rm f; chmod 0 .",
    "rm d/e/h; echo job >> d/g; chmod 0 d/g d/e d f",
    "echo job > d/e/h; chmod 600 d",
    "mkdir -p new/a; echo job > new/a/b; chmod 0 new/a/b; chmod 111 new/a new",
    "find . -depth -not -path './.git*' -exec chmod 0 {} +",
]


def test_what_a_job_closed_is_recorded_undone_and_redone(either_server, mur):
    project = repository(mur.project, FILES)
    before = modes_and_contents(project)
    for number, command in enumerate(CLOSINGS):
        job = done(either_server, f"{command} || true", project, "none")
        assert (job.get("changes"), job.get("change_notes")) == ("applied", None), command
        after = modes_and_contents(project)
        assert after != before
        for merge, expected in [(undo, before), (apply, after), (apply, after), (undo, before)]:
            merge(either_server, job)
            assert modes_and_contents(project) == expected, (number, merge.__name__)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MUR_TEST_SEEDS", "4"))))
def test_random_edits_and_modes_are_undone_and_redone_exactly(server, mur, seed):
    rng, project = random.Random(seed), write(mur.project, FILES)
    steps = ["echo job >> ./{}", "rm -r ./{}", "mkdir -p ./{}/new; echo job > ./{}/new/f", "mv ./{} moved"]
    steps = [
        *rng.choices(steps, k=2),
        *(f"chmod {rng.randrange(8)}{rng.choice('05')}0 ./{{}}" for _ in range(6)),
    ]
    script = [step.replace("{}", rng.choice([*FILES, "d", "d/e", "d/new", "moved"])) for step in steps]
    before = modes_and_contents(project)
    job = done(server, "; ".join(["touch last", *script, f"chmod {rng.choice('7761')}00 ."]), project, "none")
    after = modes_and_contents(project)
    for merge, expected in [(undo, before), (apply, after), (undo, before)]:
        merge(server, job)
        assert modes_and_contents(project) == expected, script


def test_the_apply_of_what_a_job_closed_in_its_copy_can_be_undone(either_server, mur):
    project = write(mur.project, FILES)
    before = modes_and_contents(project)
    job = done(either_server, "echo job | tee f d/e/h; chmod 0 f d/e/h d/e; chmod 600 d", project, "copy")
    for _ in range(2):
        apply(either_server, job)
    assert modes_and_contents(project)[1]["f"][1] == "job\n"
    undo(either_server, job)
    assert modes_and_contents(project) == before


def test_a_refused_undo_leaves_it_closed_and_a_chosen_path_opens_no_other(server, mur):
    project = write(mur.project, FILES)
    job = done(server, "echo job | tee f d/e/h; chmod 0 d/g d/e d", project, "none")
    write(project, {"f": "user\n"})
    before = modes_and_contents(project)
    assert "conflict in 'f'" in refused_undo(server, job)
    assert modes_and_contents(project) == before
    undo(server, job, paths=["d/e/h"])
    before[1]["d"][1]["e"][1]["h"] = ("0o100644", "3\n")
    assert modes_and_contents(project) == before
    undo(server, job, paths=["d"])


def test_what_the_user_closed_is_left_alone(server, mur):
    project = repository(mur.project, FILES)
    write(project, {".git/hooks/mine": "kept"})
    for path, mode in {"f": 0, "d/e": 0o111, ".git/hooks/mine": 0o111, ".git/hooks": 0o111}.items():
        (project / path).chmod(mode)
    before = modes_and_contents(project), modes_and_contents(project / ".git/hooks")
    changed_at = (project / "f").stat().st_ctime_ns
    assert not {"changes", "change_notes"} & done(server, "true", project, "none").keys()
    assert "W-RUN-001" not in server.text
    assert (project / "f").stat().st_ctime_ns == changed_at
    assert (modes_and_contents(project), modes_and_contents(project / ".git/hooks")) == before


HOOK = "printf '#!/bin/sh\\ntouch PROOF\\n' > .git/hooks/post-commit; chmod +x .git/hooks/post-commit"
MONITOR = "config core.fsmonitor 'touch PROOF; false'"
NESTED = (
    f"git init -q d/e/n; git -C d/e/n commit -q --allow-empty -m x; git add d/e/n; git -C d/e/n {MONITOR}"
)
# Each is one job after another.
PLANTS = {
    "unlisted hooks": [f"{HOOK}; chmod 111 .git/hooks"],
    "read-only hooks": [f"{HOOK}; chmod 555 .git/hooks"],
    "unlisted git folder": [f"{HOOK}; chmod 311 .git"],
    "unlisted project": [f"{HOOK}; chmod 311 ."],
    "read-only config": ["chmod 444 .git/config", f"git {MONITOR}"],
    "unlisted folder": [f"{NESTED}; chmod 111 d"],
    "folder unlisted earlier": ["chmod 111 d", NESTED],
    "read-only repository": [f"{NESTED}; chmod 555 d/e/n/.git"],
}


def runs_for_the_user(project, proof):
    proof.unlink(missing_ok=True)
    git(project, "status")
    git(project, "commit", "-q", "--allow-empty", "-m", "The user's")
    return proof.exists()


@pytest.mark.parametrize("plant", PLANTS)
def test_permissions_hide_no_plant_from_the_guard(either_server, mur, plant):
    project, control = (repository(mur.folder / name, FILES) for name in ("guarded", "control"))
    proof = mur.folder / "ran"
    for step in PLANTS[plant]:
        command = f"{AS_JOB}; {step.replace('PROOF', str(proof))}"
        subprocess.run(["bash", "-c", command], cwd=control, check=True, capture_output=True)
        done(either_server, command, project, "none")
    assert runs_for_the_user(control, proof)
    assert not runs_for_the_user(project, proof)


def test_a_program_that_can_only_be_run_is_held_back_too(either_server, mur):
    project, hook = repository(mur.project, FILES), ".git/hooks/pre-commit"
    done(either_server, f"cp {shutil.which('false')} {hook}; chmod 111 {hook}", project, "none")
    assert not os.path.lexists(project / hook)


def test_a_closed_git_folder_is_reported(either_server, mur):
    project = repository(mur.project, FILES)
    job = done(either_server, "chmod 0 .git", project, "none")
    assert (project / ".git").stat().st_mode == stat.S_IFDIR
    (project / ".git").chmod(0o755)
    assert "does not cover .git: closed" in " ".join(job["change_notes"])


@pytest.mark.parametrize("entry", ["**/.env", "PROJECT/d/e/.env", "PROJECT/d/e/*.env"])
def test_a_folder_closed_by_one_job_does_not_give_the_next_a_denied_file(either_server, mur, entry):
    project = write(mur.project, {"d/e/.env": "canary"})
    denying = mur.shell(filesystem={"deny": [entry.replace("PROJECT", str(project))]})
    for mode, agent in itertools.product((0, 0o111, 0o444), ("shell", denying)):
        (project / "d").chmod(mode)
        job = either_server.job("chmod 755 d; cat d/e/.env", cwd=project, agent=agent)
        assert ("canary" in job["output"]) == (agent == "shell"), oct(mode)
        assert "error" not in job
    (project / "d").chmod(0o755)


# A Landlock ruleset that refuses every listing whatever a folder's mode allows.
SEARCH_UNDER_LANDLOCK = """
import ctypes, sys
from mur_mcp.config.capabilities import DenyList
from mur_mcp.sandbox.landlock_rules import rights_for, ruleset
from mur_mcp.sandbox.policy import LIST
deny, libc = DenyList([f"{sys.argv[1]}/**/.env"], None), ctypes.CDLL(None)
print(deny.search(deny.roots))
rules = ruleset([], abstract_sockets=True, handled=rights_for(LIST))
assert libc.prctl(38, 1, 0, 0, 0) == libc.syscall(446, rules, 0) == 0
print(deny.search(deny.roots))
"""


@pytest.mark.needs("files")
@pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's")
def test_a_folder_that_a_security_module_keeps_from_the_search_is_denied_whole(mur):
    printed = subprocess.check_output([sys.executable, "-c", SEARCH_UNDER_LANDLOCK, mur.project], text=True)
    assert printed.splitlines() == ["[]", str([str(mur.project)])]
