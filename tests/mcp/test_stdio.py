"""The server as a process."""

import fcntl
import subprocess
import sys
import termios

from tests.support.mur import new_marker, processes_with, until
from tests.support.wire import Wire


def test_it_leaves_when_stdin_closes_though_nobody_reads_stdout(mur):
    with Wire(mur.env) as wire:
        mur.stack.callback(wire.process.kill)
        wire.start([f"sleep {(marker := new_marker())}"])
        until(lambda: processes_with(marker))
        for _ in range(100):
            wire.post("tools/list")
        until(lambda: unread(wire.process.stdout) > 40_000)
        wire.process.stdin.close()
        wire.process.wait(5)
        until(lambda: not processes_with(marker), seconds=1)


def test_warnings_go_to_a_bounded_log_that_doctor_names(mur):
    mur.fleet(members=["shell"], loop={"max_iterations": 8})
    log = mur.write("mcp/server.log", "x" * (1 << 20))
    mur.serve_process()
    until(lambda: log.exists() and "stale: loop.max_iterations" in log.read_text())
    assert log.stat().st_size < 1000
    assert str(log) in mur.cli("doctor")


def test_windows_is_pointed_to_wsl():
    as_windows = "import sys; from mur_mcp.cli.entry import main; sys.platform = 'win32'; main()"
    done = subprocess.run([sys.executable, "-c", as_windows], capture_output=True, text=True)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1
    assert "WSL" in done.stderr


def unread(pipe):
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
