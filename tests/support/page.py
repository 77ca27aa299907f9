"""Servers of the page, and a browser for it."""

import json
import shutil
from contextlib import contextmanager

import httpx2
from mcp.client import advertise
from mcp.server.apps import APP_MIME_TYPE, EXTENSION_ID

from tests.support.model import call

SHOWS_APPS = [advertise(EXTENSION_ID, {"mimeTypes": [APP_MIME_TYPE]})]
_OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Site:
    """A running `mur-mcp ui`."""

    def __init__(self, mur, *arguments, **options):
        self.process = mur.popen("ui", "--json", *(arguments or ["--no-open"]), **options)
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        self.url = json.loads(line)["url"]
        self.root, _, self.token = self.url.partition("#token=")

    def post(self, fields, **headers):
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        return httpx2.post(f"{self.root}api", json=fields, headers=headers, trust_env=False, timeout=60)

    def ask(self, op, **fields):
        response = self.post({"op": op, **fields})
        assert response.status_code == 200, response.text
        return response.json()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "the page's tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_OFF_THE_NETWORK)


def waits_for_approval(mur, server, model, *names):
    """Starts an agent that asks to write each of these files."""
    model.script(*(call("write_file", path=name, content="x") for name in names), "Finished.")
    agent = mur.agent(entitlements={"tools": [{"pattern": "write_file", "policy": "ask"}]})
    status = server.run("Write the files.", agent=agent, cwd=mur.project)
    assert status["state"] == "blocked"
    return status["run_id"]
