"""Short replies: grouped failures, first errors, searches and waits for output."""

import base64
import gzip
import json
from pathlib import Path

import pytest
from mcp.types import ListRootsResult, Root

from tests.support.mur import Gate, until

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.mark.large
def test_200_jobs_of_which_three_fail_alike_take_one_short_reply(server):
    failing = (
        "echo shard.c:$RANDOM:5: error: no such table; seq 300; echo shard $MUR_JOB_INDEX failed; exit 1"
    )
    jobs = [{"description": failing if n in (7, 80, 199) else "true"} for n in range(200)]
    status = server.call("parallel_jobs", jobs=jobs, wait_seconds=45)
    assert len(server.text.encode()) < 1500
    assert len(json.dumps(status)) < 1500
    assert status["counts"] == {"done": 197, "failed": 3}
    (shown,) = status["jobs"]
    assert (shown["job"], shown["alike"]) == (7, [80, 199])
    assert shown["output"].endswith("shard 7 failed\n")
    assert server.status(status["run_id"], show="problems") == status


def test_failures_that_differ_are_not_grouped_and_paging_loses_none(server):
    words = [f"{first}{second}" for first in "ghjk" for second in "lmnopq"]
    tasks = [f"seq 400; echo {word}; exit 1" for word in words] + ["exit 2", "exit 3", "exit 2", "true"]
    run_id, cursor, listed = server.run(*tasks)["run_id"], None, []
    while True:
        page = server.status(run_id, show="problems", cursor=cursor)
        listed += [[job["job"], *job.get("alike", ())] for job in page["jobs"]]
        if not (cursor := page.get("next_cursor")):
            break
        assert page["jobs_left"] == 27 - sum(map(len, listed))
    assert listed == [*([n] for n in range(24)), [24, 26], [25]]


def test_a_failed_job_shows_its_first_errors_where_output_finds_them(server):
    job = server.job("seq 5000; echo 'a.c:3:1: error: expected ;'; seq 5000; exit 1")
    (error,) = job["first_errors"]
    assert error["line"] == "a.c:3:1: error: expected ;"
    assert f"```\n{error['offset']}: a.c:3:1" in server.text
    assert server.output(job["run_id"], offset=error["offset"]).startswith("a.c:3:1")


def test_grep_with_no_job_searches_them_all_page_by_page(server):
    tasks = [{"name": "x", "description": "seq 900 | sed s/^/hit/"}, "echo none", "printf 'a hit'"]
    run_id, text, offset = server.run(*tasks)["run_id"], "", 0
    while offset is not None:
        page = server.call("mur_job_output", run_id=run_id, grep="hit", offset=offset)
        text, offset = text + page["text"], page.get("next_offset")
    assert text == "".join(f"job 0 (x): hit{n}\n" for n in range(1, 901)) + "job 2: a hit\n"
    assert server.output(run_id, grep="hit", tail=1) == "job 0 (x): hit900\njob 2: a hit\n"


def test_output_waits_for_a_match_for_new_output_or_for_the_end(server, mur):
    gate = Gate(mur.project)
    run_id = server.start(f"echo one; {gate.command}; sleep 0.2; echo two; sleep 0.2", cwd=mur.project)
    assert server.output(run_id, offset=0, wait_seconds=45) == "one\n"
    assert server.output(run_id, grep="two", wait_seconds=0.1) == ""
    gate.open()
    assert server.output(run_id, offset=4, wait_seconds=45) == "two\n"
    assert server.call("mur_job_output", run_id=run_id, grep="never", wait_seconds=45)["state"] == "done"


def test_a_jobs_file_comes_back_as_text_or_as_an_image(server):
    run_id = server.job(f"seq 3 > list; echo {PIXEL} | base64 -d > shot")["run_id"]
    assert server.output(run_id, file="list", tail=1) == "3\n"
    image = server.raw("mur_job_output", {"run_id": run_id, "file": "shot"}).content[1]
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", base64.b64decode(PIXEL))


def test_a_binary_file_is_named_over_mcp_and_written_whole_by_the_command_line(server, mur):
    run_id = server.job(r"seq 50000 | gzip > x.gz; printf 'caf\xe9\r\n\e[1m' > latin")["run_id"]
    page = server.call("mur_job_output", run_id=run_id, file="x.gz")
    packed = Path(page["path"]).read_bytes()
    assert (page["text"], page["total_bytes"]) == ("", len(packed))
    assert "binary" in server.text
    assert gzip.decompress(packed).endswith(b"\n50000\n")
    for name, content in (("x.gz", packed), ("latin", b"caf\xe9\r\n\x1b[1m")):
        with (copy := mur.folder / name).open("wb") as file:
            assert mur.popen("output", run_id, "--file", name, stdout=file).wait() == 0
        assert copy.read_bytes() == content


def test_a_redirected_diff_applies_with_git(mur):
    mur.cli("jobs", r"printf 'a\r\n\xe9\n' > f", "--cwd", mur.repository({"f": "a\n"}), "--isolation", "copy")
    with (patch := mur.folder / "patch").open("wb") as file:
        assert mur.popen("output", "last", "--what", "diff", stdout=file).wait() == 0
    assert "+a␍\n" in mur.serve().output(mur.cli("status", "last", "--json")["run_id"], what="diff")
    mur.git("apply", "--whitespace=nowarn", patch)
    assert (mur.project / "f").read_bytes() == b"a\r\n\xe9\n"


@pytest.mark.needs("cgroup")  # with none, each reply has a warning
def test_a_reply_is_as_short_as_its_result(server):
    status = server.run("echo hi")
    assert len(server.text.encode()) < 150
    assert {"folder", "seconds", "exit_code"} <= status["jobs"][0].keys()
    server.status(status["run_id"], show="details")
    assert status["jobs"][0]["folder"] in server.text

    short, long = server.run("seq 200", "seq 5000")["jobs"]
    assert short["output"].split() == [str(n + 1) for n in range(200)]
    assert 400 < len(long["output"]) <= 600
    whole = "".join(f"{n + 1}\n" for n in range(5000))
    assert whole[long["output_omitted_bytes"] - 1 :] == f"\n{long['output']}"
    assert f"{long['output_omitted_bytes']} earlier bytes" in server.text


def test_one_typo_in_five_shards_is_shown_once_and_another_failure_is_not_hidden(server, mur):
    (mur.project / "dates.py").write_text("def add(day):\n    return dya + 1\n")
    for name in "abcdef":
        tests = "".join(f"    def test_{name}{n}(self): dates.add({n})\n" for n in range(9))
        tests += "    def test_z(self): self.assertTrue(0)\n" * (name == "f")
        (mur.project / f"test_{name}.py").write_text(
            f"import unittest, dates\nclass T(unittest.TestCase):\n{tests}"
        )
    shards = [{"name": name, "description": f"python3 -B -m unittest test_{name}"} for name in "abcdef"]
    status = server.run(*shards[:5], cwd=mur.project)
    assert len(server.text.encode()) < 1500
    assert "dates.py:2: NameError: name 'dya' is not defined" in server.text
    assert [job.get("same_as") for job in status["jobs"]] == [None, 0, 0, 0, 0]
    other = server.run(*shards[4:], cwd=mur.project)["jobs"][1]
    assert "same_as" not in other
    assert "0 is not true" in other["first_errors"][1]["line"]


def test_a_wait_says_only_what_is_new_to_its_connection(server, mur):
    gate = Gate(mur.project)
    first = f"yes tick | head -2000; {gate.command}; printf 'tick\\n\\e[1mtock\\n'; sleep 600"
    run_id = server.start(first, "echo early", *["sleep 600"] * 100, cwd=mur.project, max_concurrency=2)
    until(lambda: server.status(run_id)["jobs"][0]["output_bytes"] == 10000)
    until(lambda: server.status(run_id)["counts"] == {"done": 1, "running": 2, "queued": 99})
    whole = server.status(run_id)

    quiet = server.status(run_id, wait_seconds=0.01)
    assert len(server.text.encode()) < 300
    assert "1 done" in server.text
    assert quiet["counts"] == whole["counts"]
    assert [(job["state"], job["output"]) for job in quiet["jobs"]] == [
        (job["state"], "") for job in whole["jobs"]
    ]

    gate.open()
    server.output(run_id, job=0, grep="tock", wait_seconds=45)
    assert server.status(run_id, wait_seconds=0.01)["jobs"][0]["output"] == "tick\ntock\n"
    assert "from offset 10000" in server.text
    for asking, options in ((server, {}), (mur.serve(), {"wait_seconds": 0.01})):
        assert asking.status(run_id, **options)["jobs"][0]["output"].endswith("tick\ntick\ntock\n")
    server.call("mur_job_cancel", run_id=run_id)
    assert server.status(run_id, wait_seconds=1)["jobs"][0]["output"].endswith("tick\ntick\ntock\n")


def test_a_failure_in_an_empty_folder_suggests_the_clients_project(mur, monkeypatch):
    async def roots(_):
        return ListRootsResult(roots=[Root(uri=mur.project.as_uri())])

    (started_in := mur.folder / "elsewhere").mkdir()
    monkeypatch.chdir(started_in)
    server = mur.serve()
    assert server.run("cat Makefile")["hint"].endswith(f"pass cwd={started_in}")
    assert "hint" not in server.run("cat Makefile", cwd=mur.project)
    with_roots = mur.serve_process(mode="legacy", list_roots_callback=roots)
    assert with_roots.run("cat Makefile")["hint"].endswith(f"pass cwd={mur.project}")
