"""A call's grants: checking them, asking the person about those that a model may not give, and remembering.

What the person approved is kept in $MUR_HOME, which no job can reach. Nothing in a project grants anything.
"""

import os
import re
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import anyio
from pydantic import BaseModel, ValidationError

from mur_mcp.config.capabilities import GrantKind, Grants
from mur_mcp.config.capsule import Capsule
from mur_mcp.config.catalog import Catalog
from mur_mcp.config.cwd import checked_cwd
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.files import locked, write_whole
from mur_mcp.job.seam import Answer, Question, Secrets
from mur_mcp.runs.request import RunRequest
from mur_mcp.sandbox.environment import withholds

MOST_GRANTS = 64
_VERBS = {"read": "read", "write": "read and change", "env": "be given the variable"}


class Remembered(BaseModel, frozen=True):
    """One grant that the person approved for a project."""

    project: str
    kind: GrantKind
    value: str
    at: float

    def covers(self, kind: GrantKind, value: str) -> bool:
        if "env" in (kind, self.kind):
            return (kind, value) == (self.kind, self.value)
        return self.kind in (kind, "write") and Path(value).is_relative_to(self.value)


class _GrantsFile(BaseModel):
    format: Literal["mur-mcp grants 1"] = "mur-mcp grants 1"
    grants: list[Remembered] = []


def remembered(home: Home) -> list[Remembered]:
    try:
        return _GrantsFile.model_validate_json(home.grants.read_bytes()).grants
    except FileNotFoundError:
        return []
    except ValidationError:
        remedy = "move that file aside; each grant is then asked for again"
        raise MurError("E-STO-003", f"{home.grants} is damaged, or from a newer release", remedy) from None


def revoke(
    home: Home, project: str, kind: GrantKind | None = None, value: str | None = None
) -> list[Remembered]:
    """Jobs that have started keep what they were given."""
    with _editing(home) as grants:
        gone = [
            g for g in grants if g.project == project and kind in (None, g.kind) and value in (None, g.value)
        ]
        if not gone:
            what = f"no such grant is remembered for {quoted(project, 300)}"
            raise MurError("E-ARG-002", what, "`mur-mcp grants` lists them")
        grants[:] = [grant for grant in grants if grant not in gone]
    return gone


@contextmanager
def _editing(home: Home) -> Iterator[list[Remembered]]:
    home.create_private()
    with locked(home.grants.with_suffix(".lock")):
        yield (grants := remembered(home))
        write_whole(home.grants, _GrantsFile(grants=grants).model_dump_json(indent=1).encode(), durable=True)


def project_of(cwd: Path, catalog: Catalog) -> Path:
    """The repository around a folder, unless that could not be a cwd itself."""
    top = next((folder for folder in (cwd, *cwd.parents) if os.path.lexists(folder / ".git")), cwd)
    return top if _could_be_cwd(top, catalog) else cwd


def _could_be_cwd(folder: Path, catalog: Catalog) -> bool:
    with suppress(MurError):
        return bool(checked_cwd(str(folder), catalog.home, catalog.settings.roots))
    return False


class CallGrants:
    """One call's grants, with their paths resolved. It asks once, however many of the call's jobs wait."""

    def __init__(self, request: RunRequest, catalog: Catalog, *, inherited: bool) -> None:
        """`inherited` grants are those of the job that made the call, and were checked for it."""
        if len(pairs := request.grants.pairs()) > MOST_GRANTS:
            what = f"grants has {len(pairs)} entries, over the limit of {MOST_GRANTS}"
            raise MurError("E-ARG-005", what, "name the folder that holds them")
        self._catalog = catalog
        checked = ((kind, _checked(kind, value, catalog.home)) for kind, value in pairs)
        self.granted = request.grants if inherited else Grants.of(checked)
        by_model = not inherited and (request.via == "mcp" or request.grants_from_model)
        self._for_person = [pair for pair in self.granted.pairs() if by_model and self._needs_person(*pair)]
        self._asking = anyio.Lock()
        # The answers that the file does not hold: refusals, and those for jobs that have no project.
        self._answers: dict[str | None, Answer] = {}

    def refuse_if_denied(
        self, capsules: Collection[Capsule], cwds: Collection[Path], secrets: Secrets
    ) -> None:
        for name in secrets.variables.intersection(self.granted.env):
            raise Refusal(f"{name} holds a key that no job is given", "leave it out of grants.env")
        projects: list[Path | None] = [project_of(cwd, self._catalog) for cwd in cwds]
        for capsule in capsules:
            for denied in map(capsule.manifest.capabilities.filesystem.denied, projects or [None]):
                for path in (*self.granted.read, *self.granted.write):
                    if path in secrets.files or denied.closes(path, os.path.isdir(path)):
                        what = f"{quoted(path, 300)} is denied to {capsule.name}, and no grant opens it"
                        raise Refusal(what, "leave it out of grants")

    def question(self, cwd: Path | None) -> Question | None:
        """What the person must approve before a job starts in `cwd`."""
        if not self._for_person:
            return None
        return self._unapproved(str(project_of(cwd, self._catalog)) if cwd else None)

    async def decide(self, question: Question, ask: Callable[[Question], Awaitable[Answer]]) -> Answer:
        project = question.project
        async with self._asking:
            if project in self._answers:
                return self._answers[project]
            if not (still_open := self._unapproved(project)):
                return Answer(True)
            answer = await ask(still_open)
            if answer.approved and project:
                await anyio.to_thread.run_sync(self._remember, project, still_open.grants)
            else:
                self._answers[project] = answer
            return answer

    def _needs_person(self, kind: GrantKind, value: str) -> bool:
        if kind == "env":
            return withholds(value, os.environ[value])
        folder = next(each for each in (Path(value), *Path(value).parents) if os.path.isdir(each))
        return not _could_be_cwd(folder, self._catalog)

    def _unapproved(self, project: str | None) -> Question | None:
        known = [grant for grant in remembered(self._catalog.home) if grant.project == project]
        pairs = [pair for pair in self._for_person if not any(grant.covers(*pair) for grant in known)]
        if not pairs:
            return None
        wishes = "; ".join(f"{_VERBS[kind]} {value!r}" for kind, value in pairs)
        who = f"Jobs in {project!r}, now and later," if project else "The jobs of this call"
        return Question("approval", f"{who} ask to {wishes}", grants=Grants.of(pairs), project=project)

    def _remember(self, project: str, approved: Grants) -> None:
        with _editing(self._catalog.home) as grants:
            grants += [
                Remembered(project=project, kind=kind, value=value, at=time.time())
                for kind, value in approved.pairs()
                if not any(grant.project == project and grant.covers(kind, value) for grant in grants)
            ]


def _checked(kind: GrantKind, value: str, home: Home) -> str:
    entry = f"grants.{kind} entry {quoted(value, 300)}"
    if kind == "env":
        if not re.fullmatch(r"\w+", value, re.ASCII) or value not in os.environ:
            remedy = "pass the name of a variable that is set where the server starts"
            raise MurError("E-ARG-001", f"{entry} is not in the server's environment", remedy)
        return value
    if not value.isprintable() or not os.path.isabs(path := os.path.expanduser(value)):
        raise MurError("E-ARG-001", f"{entry} is not an absolute path", "start it with / or ~/")
    if not (path := os.path.realpath(path)).isprintable():
        raise MurError("E-ARG-001", f"{entry} leads to a path that cannot be shown", "rename that")
    if Path(path).is_relative_to(home.root):
        raise Refusal(f"{entry} lies in $MUR_HOME", "read a job's files with mur_job_output")
    if not os.path.exists(path if kind == "read" else os.path.dirname(path)):
        raise MurError("E-ARG-001", f"{entry} does not exist", "correct it, or name a folder above it")
    return path
