"""What an agent CLI has of the user's own. It writes only in the job's folder; new tokens go back."""

import re
import shutil
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import anyio

from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capsule import Capsule
from mur_mcp.session.records.folder import JobFolder

if TYPE_CHECKING:
    from mur_mcp.llm.clis.protocol import AgentCli
    from mur_mcp.llm.clis.state_folder import StateFolder

_EXCHANGE_SECS = 0.25


class Grants(NamedTuple):
    """The paths that a job's sandbox must open for its CLIs."""

    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()


def cli_of(capsule: Capsule) -> CliModel | None:
    return model if capsule.models and isinstance(model := capsule.models[0], CliModel) else None


def states_folder(folder: JobFolder) -> Path:
    return folder.root / "cli"


def grants(capsule: Capsule, folder: JobFolder) -> Grants:
    read = tuple(_read_by(capsule))
    if not read:
        return Grants()
    states_folder(folder).mkdir(exist_ok=True)
    return Grants(read, (states_folder(folder),))


def _read_by(capsule: Capsule) -> Iterator[Path]:
    if model := cli_of(capsule):
        from mur_mcp.llm.clis import CLIS

        program = Path(shutil.which(model.command) or model.command).resolve()
        # An npm package's program needs the files beside it; any other is granted alone.
        yield next((parent for parent in reversed(program.parents) if parent.name == "node_modules"), program)
        yield from (path.resolve() for path in CLIS[model.provider].shared().values())
    for child in capsule.children:
        yield from _read_by(child)


def is_session_id(text: str) -> bool:
    """The job names its session, and the name goes into arguments and file patterns."""
    return bool(re.fullmatch(r"\w[\w.:-]{0,200}", text))


@asynccontextmanager
async def furnished(
    state: "StateFolder", cli: "AgentCli", files: Mapping[str, Path | bytes]
) -> AsyncIterator[None]:
    """Settings and logins hold keys, so they lie in the job's folder only while its CLI runs."""
    from mur_mcp.llm.clis.login import LoginCopy

    originals = cli.logins()
    logins: list[LoginCopy] = []

    async def keep_in_step() -> None:
        while logins:
            await anyio.sleep(_EXCHANGE_SECS)
            for login in logins:
                login.exchange()

    try:
        state.create()
        for name, path in cli.shared().items():
            state.link(name, path.resolve())
        for name, source in files.items():
            state.write(name, source if isinstance(source, bytes) else source.read_bytes())
        logins += [LoginCopy(path, state, name) for name, path in originals.items()]
        async with anyio.create_task_group() as background:
            background.start_soon(keep_in_step)
            yield
            background.cancel_scope.cancel()
    finally:
        for login in logins:
            login.exchange()
        for name in (*files, *originals):
            state.remove(name)
