"""Reaching a run's owner, this process or another: waiting on it, and sending it commands."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from mur_mcp.errors import MurError
from mur_mcp.runs.ownership.commands import Command
from mur_mcp.runs.scheduling.engine import Engine
from mur_mcp.runs.store.reader import RunRecord

OnChange = Callable[[RunRecord], Awaitable[None]]

_OWNER_REPLY_SECS = 5
# A stalled owner rings no bell.
_RECHECK_SECS = 1


async def wait_until(
    engine: Engine,
    run: RunRecord,
    seconds: float,
    until: Callable[[RunRecord], bool],
    on_change: OnChange | None = None,
) -> RunRecord:
    bell, ours = engine.bell, run.owner.id == engine.id
    async with bell.listen(run.key, None if ours else run.owner.bell) as ear:
        with anyio.move_on_after(seconds):
            while not until(run := engine.store.run(run.id)):
                with anyio.move_on_after(None if ours else _RECHECK_SECS) as quiet:
                    await ear.wait()
                if on_change and not quiet.cancelled_caught and not until(run := engine.store.run(run.id)):
                    await on_change(run)
    return run


async def send(engine: Engine, run: RunRecord, command: Command) -> None:
    db = engine.store.db
    if run.owner.id == engine.id:
        await engine.obey(run.key, command)
        await anyio.lowlevel.checkpoint()
        await db.catch_up()
        return
    row = (run.key, run.owner.id, command.model_dump_json())
    insert = "INSERT INTO commands (run, server, command) VALUES (?, ?, ?)"
    number = await db.write(lambda connection: connection.execute(insert, row).lastrowid)

    def reply() -> Any:
        return db.rows("SELECT reply FROM commands WHERE id = ?", number)[0][0]

    run = await wait_until(engine, run, _OWNER_REPLY_SECS, lambda run: bool(reply()) or not run.live)
    if not reply() and run.live:
        what = (
            f"the server that owns run {run.id} (pid {run.owner.pid}) is stalled: "
            f"it did not answer in {_OWNER_REPLY_SECS}s"
        )
        raise MurError("E-ARG-006", what, "it will obey when it wakes; or end that process, and call again")
    failure = json.loads(reply() or "[]")
    db.post("DELETE FROM commands WHERE id = ?", [number])
    if failure:
        raise MurError(*failure)
    if command.verb == "answer" and run.liveness() == "dead":
        raise MurError("E-ARG-006", f"the server that owned run {run.id} has died", "resume the run")
