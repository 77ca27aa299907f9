"""`first_errors` on the real output of failing tools, which make_corpus.py wrote to logs/."""

from pathlib import Path

import pytest

from mur_mcp.records.first_errors import diagnose
from tests.records.make_corpus import CASES

LOGS = Path(__file__).with_name("logs")
# By a log's name, or else by its tool.
CAUSES = {
    "pytest": "test_adds_a_day — test_dates.py:10: AssertionError: 5 != 4",
    "pytest-brief": "test_adds_a_day - AssertionError: 5 != 4",
    "pytest-typo": "dates.py:1: SyntaxError: '(' was never closed",
    "unittest": "test_adds_a_day — /project/test_dates.py:10: AssertionError: 5 != 4",
    "unittest-typo": "/dates.py:1: SyntaxError: '(' was never closed",
    "python": "No module named 'datez'",
    "jest": "adds a day — dates.test.js:2: Expected: 4 Received: 5",
    "jest-typo": "Cannot find module './datez'",
    "vitest": "adds a day — dates.test.js:2: AssertionError: expected 5 to be 4",
    "node": "ReferenceError: day is not defined",
    "tsc": "error TS2322: Type 'string' is not assignable to type 'number'.",
    "cargo": "error[E0308]: mismatched types --> src/main.rs:1:28",
    **dict.fromkeys(("cargo-test", "cargo-live", "cargo-make"), "adds_a_day — src/lib.rs:3:27: assertion"),
    "go": "TestAdd — dates_test.go:4: got 5, want 4",
    "go-panic": "TestAdd — panic: runtime error: index out of range",
    "go-build": "main.go:2:15: undefined: offset",
    "gcc": "dates.c:1:25: error: ‘offset’ undeclared",
    "ld": "undefined reference to `add'",
    "make": "No rule to make target 'dates.o'",
    "make-command": "pytset: No such file or directory",
    "maven": "DatesTest.addsADay:4 expected:<4> but was:<5>",
    "maven-compile": "DatesTest.java:[4,34] cannot find symbol symbol: variable offset",
}


@pytest.mark.parametrize("name", CASES)
def test_the_cause_is_found_and_nothing_else(name, tmp_path):
    cause = CAUSES.get(name) or CAUSES[name.partition("-")[0]]
    (error,) = diagnose(log := LOGS / f"{name}.log").errors
    assert cause in error.text
    assert "DECOY" not in error.text
    # It is also found after megabytes of noise, and its offset still leads to it.
    noise = b"ERROR: DECOY, of a test that passed, with a line as long as a logger's usually is\n" * 40_000
    (long := tmp_path / "log").write_bytes(noise + log.read_bytes())
    assert diagnose(long).errors == [(error.offset + len(noise), error.text)]


def test_an_error_before_a_passing_verdict_is_not_blamed(tmp_path):
    (log := tmp_path / "log").write_text("ValueError: on purpose\n3 passed in 0.1s\ncoverage is too low\n")
    assert diagnose(log).errors == []
