"""Finding the servers that a test's bridges started on demand."""

import re

import psutil

from tests.support.mur import processes_with


def standing_servers(mur):
    found = []
    for process in processes_with("mur_mcp.mcp.on_demand"):
        try:
            found += [process] if process.environ().get("MUR_HOME") == str(mur.home) else []
        except psutil.Error:
            continue
    return found


def stand(mur, port=0):
    process = mur.popen("serve", "--http", "--port", port)
    url = next(
        found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/mcp", line))
    )
    return process, url, (mur.home / "mcp/http-token").read_text().strip()
