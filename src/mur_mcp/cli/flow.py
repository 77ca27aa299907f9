"""A batch from the command line: a flow file, tasks and flags become the arguments of `parallel_jobs`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mur_mcp.config import yaml_file
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.mcp.arguments import Job, ParallelJobs, parse


def batch_arguments(flow: Path | None, jobs: list[dict[str, Any]], flags: dict[str, Any]) -> ParallelJobs:
    """A flag that was given outweighs the file's key."""
    given = {key: value for key, value in flags.items() if value is not None}
    if not flow:
        return parse(ParallelJobs, given | {"jobs": jobs})
    if jobs:
        raise MurError("E-ARG-001", "a flow names its own jobs", "pass --flow or tasks, not both")
    data = yaml_file.read(flow)
    if data.get("yes") and not given.get("yes"):
        # A flow may have come with a cloned repository.
        raise MurError(
            "E-ARG-001", "a file cannot approve tool calls", "pass --yes, or remove `yes`", str(flow)
        )
    try:
        arguments = parse(ParallelJobs, data | given)
    except MurError as error:
        raise MurError(error.code, error.what, error.remedy, str(flow)) from None
    # So that a flow works from any folder, and on any machine that has its project.
    holders: list[ParallelJobs | Job] = [arguments, *arguments.jobs]
    for holder in holders:
        holder.cwd = holder.cwd and os.path.abspath(flow.parent / os.path.expanduser(holder.cwd))
    return arguments


def described_jobs(
    tasks: Sequence[str], names: Sequence[str], after: Sequence[str], ready: Sequence[str], terminal: bool
) -> list[dict[str, Any]]:
    if len(names) > len(tasks) or (not tasks and (after or ready or terminal)):
        raise MurError(
            "E-ARG-001", "--name, --after, --ready and --terminal are for tasks", "give each its task"
        )
    jobs: list[dict[str, Any]] = [{"description": task, "terminal": terminal, "after": []} for task in tasks]
    for job, name in zip(jobs, names, strict=False):
        job["name"] = name
    for index, leaders in _assignments("--after", after, names):
        jobs[index]["after"] += leaders.split(",")
    for index, condition in _assignments("--ready", ready, names):
        jobs[index]["ready"] = condition
    return jobs


def _assignments(flag: str, values: Sequence[str], names: Sequence[str]) -> Iterator[tuple[int, str]]:
    for value in values:
        name, equals, assigned = value.partition("=")
        if not equals or name not in names:
            remedy = f"write NAME=VALUE, for a job that has a --name; {nearest(name, names)}"
            raise MurError("E-ARG-001", f"{flag} {quoted(value)} names no job", remedy)
        yield names.index(name), assigned
