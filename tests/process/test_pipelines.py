"""A failure is not hidden by what only shows its output, and all else is as bash has it."""

import subprocess
import sys

from tests.support.mur import trace

PYTHON = f"{sys.executable} -IS"
FAILING = "sh -c 'echo out; exit 3'"
FAILED = {
    f"{FAILING} | tail -20": 3,
    f"cd . && X=1 {FAILING} 2>&1 | tee log | tail -n 2 > /dev/stdout # | grep": 3,
    f"{FAILING} |& /bin/cat;": 3,
    f"{FAILING} | head -1": 3,
    "sh -c 'echo 1; echo 2; exit 1' | head -5": 1,
    f"(cd .; {FAILING} |\n  sed -n '1,5p' | cut -c1-80)": 3,
    f"echo é | {FAILING} | tail": 3,
    "sh <<'EOF' 2>&1 | tail -3\necho \"it's | here\"; exit 4\nEOF\n": 4,
    "cat > f <<EOF\n' | tail\nEOF\nset -eu; trap 'echo bye >&2' EXIT; cat f none | tail": 1,
    "(seq 100000; exit 5) | head -1": 5,
    "sh -c 'kill -9 $$' 2>&- | cat": 137,
    "for x in 1; do false; done | tail": 1,
}
AS_BASH_HAS_IT = [
    "yes | head -1",
    "set -e; cat /dev/zero | head -c 1 | wc -c | cat",
    f"set -e; {PYTHON} -uc 'while 1: print(1)' 2>&1 | head -1",
    f"{PYTHON} -c 'while 1: print(1)' 2>&- | head -2 | tail -1",
    "set -o pipefail; yes | head -1",
    f"{FAILING} | grep out",
    f"{FAILING} | grep out | tail",
    f"{FAILING} | sort",
    f"{FAILING} | tail; echo after",
    f"{FAILING} | tail && echo after",
    f"{FAILING} | grep out || false | tail",
    f"{FAILING} | tailor 2>&-",
    "false | tail & wait",
    "false | tail &",
    "! false | tail",
    "! true | tail",
    "false; echo $? $LINENO | cat",
    "echo 'false | tail' \"$(false | tail)\"",
    "cat <<EOF\nfalse | tail\nEOF",
    "if false | tail; then echo yes; fi",
    "set -e; (false; echo unreached) | grep -c . | wc -l",
    "true | tee /dev/null/x",
    "echo 'open | tail",
]


def test_the_last_pipeline_fails_with_the_command_that_it_shows(server, mur):
    lines = [*FAILED, *AS_BASH_HAS_IT]
    run_id = server.run(*lines)["run_id"]
    for line, job in zip(lines, server.all_jobs(run_id), strict=True):
        bash = subprocess.run(
            ["bash", "-c", line],
            cwd=mur.project,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        code = FAILED.get(line, bash.returncode)
        assert (job["exit_code"], job["state"]) == (code, "failed" if code else "done"), line
        assert server.output(run_id, job=job["job"]) == bash.stdout, line
    assert trace(server.job(lines[0]), "shell")[0]["command"] == lines[0]
