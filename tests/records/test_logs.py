"""Reading a job's output."""

import io
import re
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mur_mcp.records import logs
from mur_mcp.records.first_errors import first_errors
from mur_mcp.records.logs import KEPT_BYTES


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


@pytest.mark.parametrize(
    ("tool", "first"),
    [
        (
            "gcc",
            "dates.c:4:12: error: ‘offset’ undeclared (first use in this function); did you mean ‘off_t’?",
        ),
        ("pytest", "E assert 5 == 4"),
        ("cargo", "error[E0308]: mismatched types --> src/main.rs:3:22"),
        ("cargo-test", "panicked at src/lib.rs:2:24: assertion `left == right` failed"),
        ("tsc", "dates.ts(1,7): error TS2322: Type 'string' is not assignable to type 'number'."),
        ("jest", "● dates › adds a day"),
        ("go", "--- FAIL: TestAdd (0.00s) dates_test.go:7: got 5, want 4"),
    ],
)
def test_the_first_error_of_a_real_log(tool, first):
    """Each log is the tool's own output, on a small broken project."""
    log = Path(__file__).with_name("logs") / f"{tool}.log"
    error = first_errors(log)[0]
    assert error.text.endswith(first)
    assert log.read_bytes()[error.offset :].split()[0].decode() in error.text
