"""An afternoon's work on a public project, as a model would ask for it: its calls, and the text it reads.

Each step requires the facts that the next one rests on, so a reply cannot be short by leaving them out.
"""

import os
import re
import sys

from bench.measuring import PROJECT, new_home, public_project, under, warm_server
from tests.support.mur import free_port
from tests.support.projects import git, repository, tree

PYTEST = ".venv/bin/pytest -q tests"
SOURCE, GOOD, BAD = (
    "more_itertools/recipes.py",
    "return list(islice(iterable, n))",
    "return list(islice(iterabel, n))",
)
SHARDS = ("TakeTests", "TabulateTests or TakeTests", "PadnoneTests or TakeTests", "NthTests", "TailTests")


class Caller:
    def __init__(self, wire, project):
        self.wire, self.project, self.texts = wire, project, []

    def __call__(self, tool, *needed, **arguments):
        result = self.wire.request("tools/call", name=tool, arguments=arguments)
        self.texts.append(text := result["content"][0]["text"])
        assert not result.get("isError"), text
        assert all(re.search(fact, text) for fact in needed), (needed, text)
        if os.environ.get("MUR_BENCH_SHOW"):
            print(f"--- {tool}: {len(text.encode())} bytes\n{text}", file=sys.stderr)

    def run(self, run_id, jobs, *needed, **options):
        jobs = [job if isinstance(job, dict) else {"description": job} for job in jobs]
        self(
            "parallel_jobs",
            *needed,
            jobs=jobs,
            cwd=str(self.project),
            run_id=run_id,
            wait_seconds=45,
            **options,
        )


def _install_fail_and_fix(ask):
    install = f"{sys.executable} -m venv .venv && .venv/bin/pip install pytest -e ."
    ask.run("install", [install], "state: done", "Successfully installed")
    ask.run(
        "fail",
        [f"{PYTEST}/test_recipes.py -k 'Take or Nth' | tail -40"],
        "failed",
        "iterabel",
        r"recipes.py:\d+",
    )
    shards = [f"{PYTEST}/test_recipes.py -k '{shard}'" for shard in SHARDS]
    ask.run("shards", shards, "3 failed", "2 done", "iterabel")
    ask.run("fix", [f"sed -i s/iterabel/iterable/ {SOURCE}"], f"changed {SOURCE}")
    ask.run("pass", [f"{PYTEST}/test_recipes.py -v -k 'not Prime'"], "state: done", r"\d+ passed")


def _serve_and_debug(ask):
    port = free_port()
    server = {"name": "web", "description": f".venv/bin/python -m http.server -b 127.0.0.1 {port}"}
    ask.run("serve", [server | {"ready": f"http://127.0.0.1:{port}/"}], "ready: true", "deadline ends it")
    fetch = {"description": f"curl -sf 127.0.0.1:{port}/LICENSE | head -1", "after": ["serve/web"]}
    ask.run("fetch", [fetch], "Copyright")
    ask("mur_job_resume", "ready: true", run_id="serve", job=0, restart=True, wait_seconds=45)
    ask("mur_job_cancel", "cancelled", run_id="serve")
    session = {"description": ".venv/bin/python -qi -c 'import more_itertools as m'", "terminal": True}
    ask.run("debug", [session | {"ready": "output:>>>"}], ">>>")
    ask("mur_job_resume", r"\[0, 1, 2\]", run_id="debug", message="m.take(3, range(9))", wait_seconds=10)
    ask("mur_job_cancel", "cancelled", run_id="debug")


def _try_apply_and_undo(ask):
    ways = ("[*islice(iterable, n)]", "list(iterable)[:n + 1]", "tuple(islice(iterable, n))")
    edits = (f"sed -i 's/{GOOD}/return {way}/' {SOURCE}" for way in ways)
    tries = [f"{edit} && {PYTEST}/test_recipes.py -k TakeTests" for edit in edits]
    ask.run("ways", tries, "1 done", "2 failed", "changes: unapplied", isolation="copy")
    ask("mur_job_output", r"\+    return \[\*islice", run_id="ways", job=0, what="diff")
    ask("mur_job_apply", SOURCE, run_id="ways", job=0)
    (ask.project / "notes.txt").write_text("not in git\n")
    before = tree(ask.project / "more_itertools"), git(ask.project, "status", "-s")
    ask.run("clean", ["git clean -fd && git checkout ."], "deleted notes.txt", f"changed {SOURCE}")
    ask("mur_job_undo", "undone", "notes.txt", run_id="clean")
    assert (tree(ask.project / "more_itertools"), git(ask.project, "status", "-s")) == before


def replay():
    with new_home() as mur:
        project = public_project(mur.project)
        source = (project / SOURCE).read_text()
        assert GOOD in source
        repository(project, {SOURCE: source.replace(GOOD, BAD), ".gitignore": ".venv\n__pycache__\n"})
        with warm_server(mur) as wire:
            ask = Caller(wire, project)
            for steps in (_install_fail_and_fix, _serve_and_debug, _try_apply_and_undo):
                steps(ask)
    yield under(f"an afternoon on {PROJECT}: calls", len(ask.texts), 21, "calls")
    yield under(f"an afternoon on {PROJECT}: text", len("".join(ask.texts).encode()) / 1000, 10, "KB")
