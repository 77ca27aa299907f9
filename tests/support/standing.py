"""Finding the servers that a test's bridges started on demand."""

import psutil

from tests.support.mur import processes_with


def standing_servers(mur):
    found = []
    for process in processes_with("mur_mcp.server.on_demand"):
        try:
            found += [process] if process.environ().get("MUR_HOME") == str(mur.home) else []
        except psutil.Error:
            continue
    return found
