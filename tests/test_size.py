"""The code stays small enough to hold in one head."""

import sys
import threading
from pathlib import Path

from mur_mcp.config.home import PACKAGE


def test_a_shell_job_enters_at_most_60_files(mur):
    entered, recording = set(), False

    def note(frame, event, _):
        if recording and event == "call":
            entered.add(frame.f_code.co_filename)

    threading.setprofile(note)
    try:
        # The event loop's thread is running already.
        mur.portal.call(sys.setprofile, note)
        server = mur.serve()
        # The first job imports what it needs, and chooses the back end.
        server.job("true", cwd=mur.project)
        recording = True
        assert server.job("echo hi", cwd=mur.project)["output"] == "hi\n"
    finally:
        recording = False
        threading.setprofile(None)
    ours = sorted(
        str(path.relative_to(PACKAGE)) for path in map(Path, entered) if path.is_relative_to(PACKAGE)
    )
    assert "runs/engine.py" in ours
    assert len(ours) <= 60, " ".join(ours)


def test_no_file_is_much_over_500_lines():
    lengths = {path: len(path.read_text().splitlines()) for path in PACKAGE.rglob("*.py")}
    assert {path: length for path, length in lengths.items() if length > 520} == {}
