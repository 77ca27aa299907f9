"""Asking the systemd user manager for a delegated scope around the fork server."""

import os
import shutil
from importlib.util import find_spec

import anyio

from mur_mcp.process import kernel
from mur_mcp.process.spawner import Spawner

_MOVE_SECS = 10


def _bus_environment() -> dict[str, str]:
    """Clients strip these variables, but the manager's sockets are always in the same place."""
    for folder in filter(None, (os.environ.get("XDG_RUNTIME_DIR"), f"/run/user/{os.getuid()}")):
        if os.path.exists(f"{folder}/systemd/private"):
            return {"XDG_RUNTIME_DIR": folder, "DBUS_SESSION_BUS_ADDRESS": f"unix:path={folder}/bus"}
    raise OSError("no systemd user manager is running")


def _start_with_pystemd(unit: str, pid: int, address: str, oom_policy: bool) -> None:
    from pystemd.dbusexc import DBusBaseError
    from pystemd.dbuslib import DBusAddress
    from pystemd.systemd1 import Manager, unit_signatures

    unit_signatures.KNOWN_UNIT_SIGNATURES.update({b"PIDs": b"au", b"OOMPolicy": b"s", b"CollectMode": b"s"})
    properties = {b"PIDs": [pid], b"Delegate": True, b"CollectMode": b"inactive-or-failed"}
    if oom_policy:
        properties[b"OOMPolicy"] = b"continue"
    try:
        with DBusAddress(address.encode()) as bus, Manager(bus=bus) as manager:
            manager.Manager.StartTransientUnit(unit.encode(), b"fail", properties)
    except DBusBaseError as error:
        raise OSError(str(error)) from None


async def _by_pystemd(unit: str, env: dict[str, str], oom_policy: bool) -> Spawner:
    spawner = Spawner()
    await spawner.ready()
    try:
        pid, address = spawner.process.pid, env["DBUS_SESSION_BUS_ADDRESS"]
        await anyio.to_thread.run_sync(_start_with_pystemd, unit, pid, address, oom_policy)
        # The manager replies before it has moved the process.
        with anyio.fail_after(_MOVE_SECS):
            while unit not in kernel.read(f"/proc/{pid}/cgroup"):
                await anyio.sleep(0.005)
    except BaseException:
        spawner.close()
        raise
    return spawner


async def _by_systemd_run(unit: str, env: dict[str, str], oom_policy: bool) -> Spawner:
    program = shutil.which("systemd-run") or "/usr/bin/systemd-run"
    options = ["--user", "--scope", "--quiet", "--collect", f"--unit={unit}", "--property=Delegate=yes"]
    spawner = Spawner([program, *options, *["--property=OOMPolicy=continue"] * oom_policy, "--"], env)
    await spawner.ready()
    return spawner


async def start_in_scope(name: str) -> tuple[Spawner, str]:
    """The fork server, and the route that gave it a scope. Raises OSError if none does."""
    env, problem = _bus_environment(), ""
    routes = {"pystemd": _by_pystemd} if find_spec("pystemd") else {}
    for route, start in (routes | {"systemd-run": _by_systemd_run}).items():
        # Older managers refuse OOMPolicy on a scope; they always continue.
        for oom_policy in (True, False):
            try:
                return await start(f"{name}.scope", env, oom_policy), route
            except (OSError, ImportError) as error:
                problem = f"{route}: {error}"
    raise OSError(problem)
