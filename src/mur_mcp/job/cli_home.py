"""What a job's sandbox opens for its agent CLIs: parts of the user's folders to read, and one to write."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capsule import Capsule
from mur_mcp.records.folder import JobFolder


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
        from mur_mcp.agent_clis import CLIS

        program = Path(shutil.which(model.command) or model.command).resolve()
        # An npm package's program needs the files beside it; any other is granted alone.
        yield next((parent for parent in reversed(program.parents) if parent.name == "node_modules"), program)
        yield from (path.resolve() for path in CLIS[model.provider].shared().values())
    for child in capsule.children:
        yield from _read_by(child)
