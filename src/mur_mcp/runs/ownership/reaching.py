"""Reaching a run's owner, this process or another: waiting on it, and sending it commands."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from mur_mcp.errors import MurError
from mur_mcp.runs.ownership.commands import Command
from mur_mcp.runs.ownership.notifier import Notifier
from mur_mcp.runs.ownership.presence import Obey
from mur_mcp.runs.store import RunRecord, Store

OnChange = Callable[[RunRecord], Awaitable[None]]

_OWNER_REPLY_SECS = 5
# A stalled owner sends no notification.
_RECHECK_SECS = 1


@dataclass(frozen=True)
class Owners:
    """The owners of one store's runs. `obey` is this process's own."""

    store: Store
    notifier: Notifier
    own_id: str
    obey: Obey

    async def wait_until(
        self,
        run: RunRecord,
        seconds: float,
        until: Callable[[RunRecord], bool],
        on_change: OnChange | None = None,
    ) -> RunRecord:
        ours, store = run.owner.id == self.own_id, self.store
        async with self.notifier.listen(run.key, None if ours else run.owner.socket) as listener:
            with anyio.move_on_after(seconds):
                while not until(run := store.run(run.id)):
                    with anyio.move_on_after(None if ours else _RECHECK_SECS) as quiet:
                        await listener.wait()
                    if on_change and not quiet.cancelled_caught and not until(run := store.run(run.id)):
                        await on_change(run)
        return run

    async def send(self, run: RunRecord, command: Command) -> None:
        """Returns once the owner has obeyed, and raises what it raised."""
        if run.owner.id == self.own_id:
            await self.obey(run.key, command)
            await self.store.db.catch_up()
            return
        if run.owner.is_version_1 and (command.failed or command.verb in ("extend", "type")):
            raise older_owner(run)
        commands = self.store.commands
        number = await commands.send(run.key, run.owner.id, command.model_dump_json())

        def is_obeyed(run: RunRecord) -> bool:
            return bool(commands.reply_to(number)) and not self._still_asks(run, command)

        run = await self.wait_until(run, _OWNER_REPLY_SECS, lambda run: is_obeyed(run) or not run.live)
        reply = commands.reply_to(number)
        if not reply and run.live:
            what = (
                f"the server that owns run {run.id} (pid {run.owner.pid}) is stalled: "
                f"it did not answer in {_OWNER_REPLY_SECS}s"
            )
            raise MurError(
                "E-ARG-006", what, "it will obey when it wakes; or end that process, and call again"
            )
        commands.forget(number)
        if failure := json.loads(reply or "[]"):
            raise MurError(*failure)
        if command.verb != "cancel" and run.liveness() == "dead":
            raise MurError("E-ARG-006", f"the server that owned run {run.id} has died", "resume the run")

    def _still_asks(self, run: RunRecord, command: Command) -> bool:
        """An owner of the store's version 1 replies to an answer before it records that the job goes on."""
        askers = self.store.jobs_in(run.key, ["blocked"]) if command.verb == "answer" else []
        return any(asker.question_id == command.question_id for asker in askers)


def older_owner(run: RunRecord) -> MurError:
    what = f"run {run.id} belongs to an older mur-mcp (pid {run.owner.pid}), which cannot do this"
    return MurError("E-ARG-006", what, "wait for the run to end, or cancel it, and then resume it here")
