"""The command line."""

import json
import os
import pty
import re
import signal
import subprocess
import tomllib

import pytest

from tests.support.model import call
from tests.support.mur import PROGRAM, Gate, new_marker, processes_with, until
from tests.support.wire import Wire


def test_exit_statuses_and_reports(mur):
    assert mur.cli("run", "shell", "--task", r"printf '\033]0;title\007hi\n'", "--run-id", "a").startswith(
        "hi\n"
    )
    assert mur.cli("jobs", "true", "seq 9; exit 3", "--run-id", "b", "--json", code=1)["counts"] == {
        "done": 1,
        "failed": 1,
    }
    assert "stopped at deadline" in mur.cli(
        "run", "shell", "--task", "sleep 600", "--deadline", "0.2s", code=1
    )
    assert "did you mean 'shell'" in mur.cli("run", "shel", "--task", "true", code=2)
    assert mur.cli("output", "b", "--job", "1", "--tail", "2") == "8\n9\n"
    assert "exit_code=0" in mur.cli("trace", "show", "a")
    assert mur.cli("status", "b", "--json", code=1)["state"] == "failed"
    assert len(mur.cli("jobs", "--json")["runs"]) == 3
    manifest = mur.write(
        "elsewhere/murmur.yaml", {"name": "m", "version": "1", "capabilities": {"shell": {"allow": ["echo"]}}}
    )
    assert mur.cli("run", "--manifest", manifest, "--task", "echo 1").startswith("1\n")


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGINT, "cancelled"), (signal.SIGTERM, "server_exit")]
)
def test_a_signal_settles_the_commands_run_and_resume_finishes_it(mur, number, reason):
    task = f"test -e go || sleep {(marker := new_marker())}"
    process = mur.popen("run", "shell", "--task", task, "--cwd", mur.project, "--run-id", "r", "--json")
    until(lambda: processes_with(marker))
    process.send_signal(number)
    assert json.loads(process.communicate()[0])["stop_reason"] == reason
    assert process.returncode == 1
    assert not processes_with(marker)
    (mur.project / "go").touch()
    assert mur.cli("resume", "r", "--json")["state"] == "done"


def test_at_a_terminal_there_is_no_deadline_and_the_person_is_asked(mur, model):
    model.script(call("write_file", path="f", content="x"), "done")
    agent = mur.agent(entitlements={"tools": [{"pattern": "*", "policy": "ask"}]})
    ours, theirs = pty.openpty()
    process = mur.popen(
        "run", agent, "--task", "go", "--cwd", mur.project, "--run-id", "r", stdin=theirs, stdout=theirs
    )
    assert any("wants to call write_file" in line for line in process.stderr)
    os.write(ours, b"y\n")
    assert process.wait() == 0
    assert (mur.project / "f").exists()
    assert "deadline_secs" not in mur.cli("trace", "show", "r", "--json")[0]
    os.close(ours), os.close(theirs)


def test_watch_shows_time_left_and_the_last_output(server, mur):
    gate = Gate(mur.project)
    run_id = server.start(f"echo '[bold]latest'; {gate.command}", cwd=mur.project, deadline="10m")
    with gate.reached():
        server.output(run_id, grep="latest", wait_seconds=20)
        server.status(run_id)  # the server records all that it has done before it answers
        frame = mur.cli("watch", env={"COLUMNS": "160"})
    assert f"{run_id}  running  alive" in frame
    assert re.search(" (10m|9m5.s) ", frame)
    assert frame.count("[bold]latest") == 2


@pytest.mark.parametrize("client", ["claude-desktop", "claude-code", "cursor", "vscode", "codex", "gemini"])
@pytest.mark.large
def test_each_clients_entry_works_in_a_bare_environment(mur, client):
    text = mur.popen("config", client).communicate()[0]
    parsed = tomllib.loads(text) if client == "codex" else json.loads(text)
    entry = parsed[{"codex": "mcp_servers", "vscode": "servers"}.get(client, "mcpServers")]["mur"]
    assert os.path.isabs(entry["command"])
    assert entry["env"]["PATH"] == mur.env["PATH"]
    with Wire(entry["env"], [entry["command"], *entry["args"]]) as wire:
        assert wire.wait(wire.start(["true"]))["state"] == "done"


def test_the_codex_entry_names_the_variables_to_pass_and_holds_no_value(mur):
    text = mur.popen("config", "codex", env={"MY_MIRROR": "sesame"}).communicate()[0]
    passed = tomllib.loads(text)["mcp_servers"]["mur"]["env_vars"]
    assert {"MY_MIRROR", "HTTPS_PROXY", "PIP_INDEX_URL", "JAVA_HOME"} <= set(passed)
    assert "sesame" not in text


def test_the_demo_runs(mur):
    text = (demo := mur.popen("demo")).communicate()[0]
    assert demo.returncode == 0, text
    assert "Every job ended as planned" in text
    assert "resource_limit: max_file_size_bytes" in text


def test_serving_imports_nothing_heavy_and_never_ray(mur):
    with (
        Wire(
            mur.env | {"PYTHONPROFILEIMPORTTIME": "1"}, stderr=(log := (mur.folder / "log").open("w"))
        ) as wire,
        log,
    ):
        wire.request("tools/list")
        wire.wait(wire.start(["true"]))
    imported = {line.rpartition("|")[2].strip() for line in (mur.folder / "log").read_text().splitlines()}
    assert "mur_mcp.sandbox" in imported
    assert not imported & {
        "ray",
        "wasmtime",
        "typer",
        "genai_prices",
        "ruamel",
    }


def test_an_ascii_locale_changes_nothing(mur):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "✓ done" in mur.cli("jobs", "true", "--show", "details", env=ascii_only)
    assert mur.serve_process(env=ascii_only, program=PROGRAM).job("echo é")["output"] == "é\n"


def test_a_closed_pipe_is_no_traceback(mur):
    mur.cli("run", "shell", "--task", "seq 200000", "--run-id", "r")
    process = mur.popen("output", "r", stdout=subprocess.PIPE)
    process.stdout.close()
    assert process.stderr.read() == ""
