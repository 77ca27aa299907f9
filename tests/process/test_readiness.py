"""Telling when a service is ready, and why it is not."""

import sys

import pytest

from tests.support.mur import free_port, until

# It listens at once, but answers 503 until the file `warm` exists.
SERVER = """
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(302 if os.path.exists("warm") and self.path == "/health" else 503)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def serving(mur, port, ready):
    (mur.project / "serve.py").write_text(SERVER)
    return {"name": "web", "description": f"{sys.executable} -IS serve.py {port}", "ready": ready}


@pytest.mark.parametrize(
    "ports", [{}, pytest.param({"ports": "private"}, marks=pytest.mark.needs("sandbox"))]
)
def test_followers_wait_until_it_answers_or_passes_its_check(server, mur, ports):
    port = free_port()
    web = serving(mur, port, f"http://localhost:{port}/health")
    # `cat` would end at once if its input were closed.
    watcher = {"name": "watcher", "description": "cat", "ready": "command:ls warm | tail -1"}
    follower = {"description": "test -e warm", "after": ["web", "watcher"]}
    run_id = server.start(web, watcher, follower, cwd=mur.project, **ports)

    def reasons():
        return " ".join(job.get("activity", "") for job in server.all_jobs(run_id))

    until(lambda: "it answers 503" in reasons() and "the check exits with 2: ls: " in reasons())
    (mur.project / "warm").touch()
    assert server.wait(run_id)["counts"] == {"done": 3}
    assert not any("killed_leftovers" in job for job in server.all_jobs(run_id))


def test_a_wait_says_at_once_that_it_listens_on_another_port(server, mur):
    port, awaited = free_port(), free_port()
    run_id = server.start(serving(mur, port, f"port:{awaited}"), cwd=mur.project)
    job = server.status(run_id, wait_seconds=45)["jobs"][0]
    assert f"listens on {port}, not on {awaited}" in job["wrong_port"]
    assert job["seconds"] < 30
