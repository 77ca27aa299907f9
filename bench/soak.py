"""Mixed work on two servers, with random cancels, stream cuts and SIGKILLs: `python -m bench.soak --kills N`.

The seed fixes the choices that it makes, not how they interleave with the servers' work.
"""

import argparse
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from bench.measuring import MUR, family, is_at_rest, new_home
from tests.support.model import Say, ScriptedModel, call
from tests.support.mur import cgroups_left_by, new_marker, processes_with, until
from tests.support.projects import contents, write
from tests.support.wire import Wire

KINDS = ("command", "worktree", "copy", "in place", "graph", "service", "retry", "agent", "wasm")
RETRIES = 1
ORIGINAL = {f"old/{number}": b"%d\n" % number for number in range(40)}


@dataclass
class Run:
    id: str
    kind: str
    tokens: list
    # For each job, how often it was asked to run, and its result once one was seen.
    asked: Counter = field(default_factory=Counter)
    finished: dict = field(default_factory=dict)
    applied: set = field(default_factory=set)


class Soak:
    def __init__(self, mur, model, seed):
        self.mur, self.random, self.marker = mur, random.Random(seed), new_marker()
        self.runs, self.pids, self.tally = [], [], Counter()
        self.repository = mur.repository({"f": ""})
        (tallies := mur.folder / "tallies").mkdir()
        self.tallies, self.plain_folder = tallies, mur.folder / "plain"
        self.plain_folder.mkdir()
        model.install(mur)
        model.script(self.reply)
        mur.configure(
            capsules={
                name: {"capabilities": {"filesystem": {"write": [str(tallies)]}}}
                for name in ("shell", "coder")
            }
        )
        self.servers = [self.start_server(), self.start_server()]

    def start_server(self):
        wire = Wire(self.mur.env, MUR)
        self.pids.append(wire.process.pid)
        return wire

    def command(self, token, first=":", file="f"):
        pause = self.random.choice([0, 0, 0.05, 0.3, 1])
        return (
            f"echo >> {self.tallies}/{token}; {first}; env -i setsid sleep {self.marker} & "
            f"echo {token} > {file}; sleep {pause}; touch {self.tallies}/{token}.met; printf 'whole {token}'"
        )

    def job(self, kind, tokens, number):
        token, tallies = tokens[number], self.tallies
        job = {"name": token, "description": token if kind in ("agent", "wasm") else self.command(token)}
        if kind == "copy":
            job["description"] = self.command(token, file=f"f-{token}")
        elif kind == "in place":
            job["description"] = self.command(token, "rm -rf old", file=f"f-{token}")
        elif kind == "retry":
            job["description"] = self.command(token, f"test $(wc -c < {tallies}/{token}) -gt 1 || exit 1")
        elif kind == "service" and number == 0:
            job |= {"description": f"{job['description']}; exec sleep {self.marker}", "ready": "output:whole"}
        elif kind in ("graph", "service") and number:
            leaders = self.random.sample(tokens[:number], self.random.randint(1, number))
            early = "; ".join(f"test -e {tallies}/{each}.met || touch {tallies}/early" for each in leaders)
            job |= {"description": self.command(token, early), "after": leaders}
        return job

    def reply(self, asked):
        has_result = any(message["role"] == "tool" for message in asked.messages)
        step = Say(f"whole {asked.task}") if has_result else call("bash", command=self.command(asked.task))
        stream = b"".join(step.events("chat"))
        return [stream[: self.random.randrange(len(stream))] if self.random.random() < 0.3 else stream]

    def dispatch(self, wire):
        kind = self.random.choice(KINDS)
        tokens = [f"t{len(self.runs)}-{n}" for n in range(self.random.randint(1 + (kind == "service"), 4))]
        options = {
            "worktree": {"cwd": str(self.repository), "isolation": "worktree"},
            "copy": {"cwd": str(self.plain_folder), "isolation": "copy"},
            "in place": {"cwd": str(self.mur.folder / "places" / tokens[0])},
            "retry": {"retries": RETRIES},
            "agent": {"agent": "coder"},
            "wasm": {"agent": "wordcount"},
        }.get(kind, {})
        if kind == "in place":
            write(options["cwd"], ORIGINAL)
        jobs = [self.job(kind, tokens, number) for number in range(len(tokens))]
        try:
            run_id = wire.call("parallel_jobs", jobs=jobs, max_concurrency=2, **options)["run_id"]
        except RuntimeError as refusal:
            assert "the fork server did not start" in str(refusal)
        else:
            self.runs.append(Run(run_id, kind, tokens, Counter(range(len(tokens)))))

    def check(self, wire, run):
        status = wire.call("mur_job_status", run_id=run.id)
        assert len(status["jobs"]) == len(run.tokens), status
        for job in status["jobs"]:
            number, token = job["job"], run.tokens[job["job"]]
            if run.kind == "service" and number == 0:
                continue  # it starts again for each follower that does
            if number in run.finished:
                assert (job["state"], job["output"]) == ("done", run.finished[number]), (
                    f"a result was lost: {status}"
                )
            if job["state"] == "done":
                expected = f'"bytes": {len(token)}}}' if run.kind == "wasm" else f"whole {token}"
                assert job["output"].endswith(expected), f"done, but not whole: {status}"
                assert run.kind != "worktree" or job["diffstat"].startswith("1 file"), status
                run.finished[number] = job["output"]
            assert job["state"] != "failed" or job.get("error", "")[6:15] in ("E-RUN-014", "E-LLM-002"), (
                status
            )
            tally = self.tallies / token
            allowed = run.asked[number] + RETRIES * (run.kind == "retry")
            assert not tally.exists() or tally.stat().st_size <= allowed, f"ran twice: {status}"
        assert not (self.tallies / "early").exists(), f"a follower started early: {status}"
        whole = len(run.tokens) - (run.kind == "service")
        assert status["state"] != "done" or len(run.finished) == whole, status
        return status

    def resume(self, wire, run):
        status = self.check(wire, run)
        again = [
            job["job"]
            for job in status["jobs"]
            if job["state"] != "done" and "E-LLM" not in job.get("error", "")
        ]
        if status["liveness"] in ("dead", "n/a") and again:
            run.asked.update(again)
            try:
                wire.call("mur_job_resume", run_id=run.id)
            except RuntimeError as refusal:
                assert "the fork server did not start" in str(refusal)
                run.asked.subtract(again)
            self.tally["resumes"] += 1

    def cancel(self, wire, run):
        self.tally["cancels"] += wire.call("mur_job_cancel", run_id=run.id).get("stop_reason") == "cancelled"

    def apply(self, wire, run):
        """A first apply is left under way, so that the next kill may hit it."""
        self.check(wire, run)
        for number in run.finished.keys() - run.applied if run.kind == "copy" else ():
            wire.post("tools/call", name="mur_job_apply", arguments={"run_id": run.id, "job": number})
            run.applied.add(number)
            self.tally["applies"] += 1

    def undo(self, wire, run):
        """As an apply, it is left under way."""
        if self.check(wire, run)["liveness"] in ("dead", "n/a"):
            wire.post("tools/call", name="mur_job_undo", arguments={"run_id": run.id})
            self.tally["undos"] += 1

    def require_undone(self, run):
        """However its jobs, and earlier undos, were cut short."""
        try:
            self.servers[0].call("mur_job_undo", run_id=run.id)
        except RuntimeError as refusal:
            assert "no changes on record" in str(refusal), refusal
        found = contents(self.mur.folder / "places" / run.tokens[0])
        assert found == ORIGINAL, f"{run.id} was not undone: {set(found) ^ set(ORIGINAL)}"

    def require_applied(self, run):
        for number in run.applied:
            wire, token = self.servers[0], run.tokens[number]
            wire.call("mur_job_apply", run_id=run.id, job=number)
            assert (self.plain_folder / f"f-{token}").read_text() == f"{token}\n"
            assert wire.call("mur_job_apply", run_id=run.id, job=number)["files"] == []

    def kill(self):
        """The server, its fork server or both. Nothing counts as a kill unless it was there to be killed."""
        index = self.random.randrange(2)
        server, *helpers = family(self.servers[index])
        victims = self.random.choice([[server], [server], helpers or [server], [*helpers, server]])
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        self.tally["kills"] += 1
        if server in victims:
            self.servers[index].__exit__(None, None, None)
            self.servers[index] = self.start_server()

    def round(self):
        for _ in range(self.random.randint(1, 3)):
            self.dispatch(self.random.choice(self.servers))
        for _ in range(3):
            time.sleep(self.random.choice([0, 0, 0.01, 0.05]))
            action = self.random.choice([self.check, self.check, self.resume, self.resume, self.cancel])
            action(self.random.choice(self.servers), self.random.choice(self.runs[-8:]))
        if copies := [run for run in self.runs if run.kind == "copy"]:
            self.apply(self.random.choice(self.servers), self.random.choice(copies[-3:]))
            time.sleep(self.random.choice([0, 0.005, 0.02]))
        if in_place := [run for run in self.runs if run.kind == "in place"]:
            self.undo(self.random.choice(self.servers), self.random.choice(in_place[-3:]))
            time.sleep(self.random.choice([0, 0.005, 0.02]))
        self.kill()

    def settle(self):
        for run in self.runs:
            self.servers[0].wait(run.id)
            self.check(self.servers[1], run)

    def require_no_leak(self):
        self.settle()
        until(lambda: not processes_with(self.marker))
        for run in self.runs:
            self.require_undone(run) if run.kind == "in place" else self.require_applied(run)
        left = [
            *self.plain_folder.glob(".mur-apply-*"),
            *self.mur.home.glob("mcp/runs/*/*/work/.git"),
        ]
        assert not left, f"copies leaked: {left}"
        counts = []
        for _ in range(3):
            for wire in self.servers * 12:
                self.dispatch(wire)
            for run in self.runs[-24:]:
                self.servers[0].wait(run.id)
            until(lambda: all(map(is_at_rest, self.servers)))
            counts.append(
                sum(
                    process.num_fds()
                    for wire in self.servers
                    for process in family(wire)
                    if process.status() != "zombie"
                )
            )
        # Cached Landlock rules hold a bounded number of descriptors, which the first round fills.
        assert counts[2] <= counts[1] + 8, f"descriptors leaked: {counts}"
        self.settle()
        for wire in self.servers:
            wire.__exit__(None, None, None)
        until(lambda: not processes_with(self.marker) and not any(map(cgroups_left_by, self.pids)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options, started = parser.parse_args(), time.monotonic()
    with new_home() as mur:
        soak = Soak(mur, ScriptedModel(), options.seed)
        while soak.tally["kills"] < options.kills:
            soak.round()
        soak.require_no_leak()
    jobs, done = (sum(len(getattr(run, name)) for run in soak.runs) for name in ("tokens", "finished"))
    print(
        f"seed {options.seed}: {dict(soak.tally)}, {len(soak.runs)} runs, "
        f"{done} of {jobs} jobs done, in {time.monotonic() - started:.0f}s"
    )
    print("nothing lost, repeated, falsely done or leaked")


if __name__ == "__main__":
    main()
