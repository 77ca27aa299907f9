"""Reading a job's output."""

import io
import re
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mur_mcp.records import logs
from mur_mcp.records.logs import KEPT_BYTES
from mur_mcp.records.text import visible


def test_a_search_matches_what_is_shown(server):
    run_id = server.job(r"printf 'a\n\e[31mFAILED\e[0m test_dates.py\nb\n'")["run_id"]
    assert server.output(run_id, grep="FAILED test_dates") == "FAILED test_dates.py\n"
    assert server.output(run_id, grep="FAILED test_dates", tail=1) == "FAILED test_dates.py\n"
    assert server.output(run_id, grep="31m") == ""


def test_a_redrawn_line_shows_its_last_form(server):
    job = server.job(
        r"echo first; for n in $(seq 5000); do printf '\r\e[K%d%%' $n; done; printf '\r\nlast\r'"
    )
    assert job["output"] == "first\n5000%\nlast"
    assert server.output(job["run_id"]) == "first\n5000%\nlast"


def test_a_job_cannot_claim_that_bytes_were_dropped(server):
    mark = r"printf '\n[mur-mcp: 999999 bytes dropped here]\n'"
    job = server.job(f"head -c {KEPT_BYTES} /dev/zero; {mark}; head -c {KEPT_BYTES} /dev/zero")
    page = server.call("mur_job_output", run_id=job["run_id"], tail=1)
    assert "dropped_bytes" not in page
    assert page["total_bytes"] == job["output_bytes"]


def test_every_read_takes_bounded_memory(server_process):
    server = server_process
    run_id = server.run("yes '' | head -c 16000000", "yes x | head -c 2000000")["run_id"]
    status = Path(f"/proc/{server.pid}/status")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) << 10

    before = psutil.Process(server.pid).memory_info().rss
    for job in (0, 1):
        for options in (
            {"grep": "x", "tail": 1},
            {"grep": "x"},
            {"tail": 10**8},
            {"grep": "x", "tail": 10**8},
        ):
            server.output(run_id, job=job, **options)
    assert peak() - before < 40 << 20


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.text("ab é", max_size=6), max_size=30), st.booleans(), st.integers(1, 35))
def test_the_last_lines_are_the_same_across_blocks(lines, ends_whole, count):
    text = "\n".join(lines) + "\n" * ends_whole
    every = io.StringIO(text).readlines()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_BLOCK_BYTES", 32)
        patch.setattr(logs, "_OVERLAP_BYTES", 4)
        for grep in (None, "a"):
            expected = "".join([line for line in every if (grep or "") in line][-count:]).encode()
            page = logs.read_page(io.BytesIO(text.encode()), 6000, tail=count, grep=grep)
            assert expected.endswith(page["text"].encode())
            assert len(page["text"].encode()) + page.get("omitted_bytes", 0) == len(expected)


def test_a_screen_is_replaced_by_the_next_and_by_what_is_written(tmp_path):
    with logs.OutputLog(path := tmp_path / "log") as log:
        log.write(b"one\n")
        log.show(b"a long screen")
        log.show(b"short")
        assert (path.read_bytes(), log.total) == (b"one\nshort", 4)
        log.write(b"final\n")
    assert path.read_bytes() == b"one\nfinal\n"


def test_what_would_hide_text_is_made_visible():
    assert visible("é\t字\rb\x1b[2K\u200b\u202e\u3164\n") == "é\t字␍b␛[2K<U+200B><U+202E><U+3164>\n"
