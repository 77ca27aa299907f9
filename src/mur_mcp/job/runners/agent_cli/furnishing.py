"""Copying the user's settings and login into a CLI's state folder, and carrying new tokens back."""

import fcntl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio

from mur_mcp.agent_clis.login import LoginCopy, needs_refresh
from mur_mcp.agent_clis.protocol import AgentCli, Files
from mur_mcp.agent_clis.state_folder import StateFolder
from mur_mcp.errors import MurError

_EXCHANGE_SECS = 0.25
_LONGEST_TURN_SECS = 60


@asynccontextmanager
async def furnished(
    state: StateFolder,
    cli: AgentCli,
    files: Mapping[str, Path | bytes],
    refresh_lock: Path,
    has_answered: Callable[[], bool],
) -> AsyncIterator[None]:
    """Settings and logins hold keys, so they lie in the job's folder only while its CLI runs."""
    originals = cli.logins()

    async def keep_in_step(logins: list[LoginCopy], turn: ExitStack) -> None:
        turn_ends = anyio.current_time() + _LONGEST_TURN_SECS
        while logins:
            await anyio.sleep(_EXCHANGE_SECS)
            for login in logins:
                login.exchange()
            if has_answered() or anyio.current_time() > turn_ends:
                turn.close()

    with ExitStack() as turn, ExitStack() as afterwards:
        await _take_turn_to_refresh(originals, refresh_lock, turn)
        for name in (*files, *originals):
            afterwards.callback(state.remove, name)
        logins = _furnish(state, cli.shared(), files, originals)
        for login in logins:
            afterwards.callback(login.exchange)
        async with anyio.create_task_group() as background:
            background.start_soon(keep_in_step, logins, turn)
            yield
            background.cancel_scope.cancel()


async def _take_turn_to_refresh(logins: Files, lock: Path, turn: ExitStack) -> None:
    """A refresh token works once, so jobs that find the login expired start one at a time."""
    file = turn.enter_context(lock.open("a"))
    while any(map(needs_refresh, logins.values())):
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await anyio.sleep(_EXCHANGE_SECS)
    return turn.close()


def _furnish(
    state: StateFolder, shared: Files, files: Mapping[str, Path | bytes], logins: Files
) -> list[LoginCopy]:
    try:
        state.create()
        for name, path in shared.items():
            state.link(name, path.resolve())
        for name, source in files.items():
            state.write(name, source if isinstance(source, bytes) else source.read_bytes())
        return [LoginCopy(path, state, name) for name, path in logins.items()]
    except (NotADirectoryError, IsADirectoryError, PermissionError) as error:
        what = f"{state.path} cannot be furnished: {error.strerror}: {error.filename}"
        raise MurError("E-RUN-007", what, "correct that file, or start a new job") from None
