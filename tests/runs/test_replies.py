"""Short replies: grouped failures, first errors, searches and waits for output."""

import base64
import gzip
import json
from pathlib import Path

from mcp.types import ListRootsResult, Root

from tests.support.mur import Gate

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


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
    mur.git("apply", "--whitespace=nowarn", patch)
    assert (mur.project / "f").read_bytes() == b"a\r\n\xe9\n"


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
