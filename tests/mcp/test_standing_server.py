"""`serve --http` and the bridge to it."""

import re
import stat

import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from tests.support.mur import PROGRAM, Gate, Server
from tests.support.standing import stand
from tests.support.wire import Wire

pytestmark = pytest.mark.large
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}


def test_the_token_the_origin_the_host_and_the_size_are_checked(mur):
    _, url, token = stand(mur)
    assert stat.S_IMODE((mur.home / "mcp/http-token").stat().st_mode) == 0o600

    def status(padding="", **headers):
        body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO | {"padding": padding}}
        headers = {
            "Accept": "application/json, text/event-stream",
            "Authorization": f"Bearer {token}",
        } | headers
        return httpx2.post(url, json=body, headers=headers, trust_env=False).status_code

    assert [status(), status(Authorization=""), status(Authorization=f"Bearer {token}x")] == [200, 401, 401]
    assert [
        status(Origin="http://site.invalid"),
        status(Origin="http://localhost:1"),
        status(Host="site.invalid"),
    ] == [403, 200, 421]
    assert status("x" * (17 << 20)) == 413
    assert "cannot listen" in mur.cli("serve", "--http", "--port", url.split(":")[2].split("/")[0], code=2)


@pytest.mark.needs("files")
@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_client_connects_directly_and_its_jobs_cannot_read_the_token(mur, mode):
    _, url, token = stand(mur)
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False)
    server = Server(mur.portal, mur.connect(streamable_http_client(url, http_client=http), mode=mode))
    (mur.folder / "beside").write_text("readable\n")
    output = server.job(f"cat {mur.folder}/beside {mur.home}/mcp/http-token")["output"]
    assert output.startswith("readable\n")
    assert re.search("http-token: (Permission denied|No such file)", output)
    assert token not in output


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_runs_outlive_a_bridge_and_a_bridge_outlives_a_restart(mur, mode):
    standing, url, token = stand(mur)
    first, gate = mur.serve_process("serve", "--connect", url, mode=mode), Gate(mur.project)
    run_id = first.start(f"{gate.command}; echo é", cwd=mur.project)
    first.kill()
    second = mur.serve_process("serve", "--connect", url, mode=mode)
    gate.open()
    assert second.wait(run_id)["jobs"][0]["output"] == "é\n"
    unfinished = second.start("sleep 600")
    standing.terminate()
    standing.wait()
    with pytest.raises(MCPError, match="E-NET-001"):
        second.status(unfinished)
    assert stand(mur, url.split(":")[2].split("/")[0])[2] == token
    assert second.status(unfinished)["stop_reason"] == "server_exit"


def test_each_bridge_is_a_connection_of_its_own(mur):
    url = stand(mur)[1]
    first, second = (mur.serve_process("serve", "--connect", url) for _ in range(2))
    run_id = first.start("echo up; sleep 600")
    first.output(run_id, grep="up", wait_seconds=45)
    outputs = [each.status(run_id, wait_seconds=0.01)["jobs"][0]["output"] for each in (first, first, second)]
    assert outputs == ["up\n", "", "up\n"]


def test_a_bridge_answers_what_is_no_message_and_goes_on(mur):
    with Wire(mur.env, [*PROGRAM, "serve", "--connect", stand(mur)[1]]) as wire:
        for line, request_id, code in (
            (b"[1]", None, -32600),
            (b'\xff{"half', None, -32700),
            (b"[" * 100_000, None, -32700),
            (b'{"jsonrpc": "2.0", "id": 7, "method": "ping", "params": null}', 7, -32600),
            (b'{"jsonrpc": "2.0", "method": "notifications/cancelled", "params": null}', None, -32600),
            (b'{"jsonrpc": "2.0", "id": 8, "method": "tools/call", "params": {"_meta": 1}}', 8, -32602),
        ):
            wire.process.stdin.write(line + b"\n")
            wire.process.stdin.flush()
            assert wire.receive(request_id)["error"]["code"] == code
        assert wire.request("tools/list")["tools"]


def test_the_token_is_not_sent_in_clear_to_another_machine(mur):
    assert "may not be sent" in mur.cli("serve", "--connect", "http://elsewhere.invalid/mcp", code=2)
