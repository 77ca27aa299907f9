"""`serve --standing`: a bridge that starts the standing server when it is needed."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.mur import Gate, until
from tests.support.standing import standing_servers

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def ended_afterwards(mur):
    yield
    for server in standing_servers(mur):
        server.terminate()


def test_two_bridges_share_one_server_and_its_work_outlives_them(mur):
    entry = json.loads(mur.popen("config", "cursor", "--standing").communicate()[0])["mcpServers"]["mur"]

    def bridge(_=None):
        return mur.serve_process(*entry["args"], program=[entry["command"]])

    with ThreadPoolExecutor() as threads:
        first, second = threads.map(bridge, range(2))
    gate = Gate(mur.project)
    run_id = first.start(f"{gate.command}; echo outlived", cwd=mur.project)
    assert second.status(run_id)["liveness"] == "alive"
    assert len(standing_servers(mur)) == 1
    for each in (first, second):
        assert not psutil.Process(each.pid).children()
        each.kill()
    gate.open()
    assert bridge().wait(run_id)["jobs"][0]["output"] == "outlived\n"


def test_it_leaves_when_idle_but_not_during_a_run_and_comes_back(mur):
    bridge, gate = mur.serve_process("serve", "--standing", "--idle", "1s", mode="legacy"), Gate(mur.project)
    run_id = bridge.start(f"{gate.command}; echo finished", cwd=mur.project)
    (server,) = standing_servers(mur)
    with gate.reached(), pytest.raises(psutil.TimeoutExpired):
        server.wait(2)
    until(lambda: not standing_servers(mur))
    assert bridge.status(run_id)["jobs"][0]["output"] == "finished\n"


@pytest.mark.parametrize(
    ("options", "said"),
    [(["--http"], "starts its own"), (["--connect", "http://127.0.0.1:1"], "only"), (["--idle=x"], "--idle")],
)
def test_options_that_do_not_go_with_it_are_refused(mur, options, said):
    assert said in mur.cli("serve", "--standing", *options, code=2)
