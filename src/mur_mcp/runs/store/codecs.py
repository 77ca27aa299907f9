"""How values are written in the store's text columns."""

import json
from collections.abc import Sequence
from functools import cache

from pydantic import TypeAdapter

from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.workspace import Worktree

# A server of version 1 would resume a graph as a plain batch. It cannot read a request under this key, and
# its error quotes the key.
_NEWER = "needs a newer mur-mcp"
# Whether a row of `jobs` holds an attempt that has begun. Version 1 sets no `started_at`.
STARTED = (
    "(coalesce(started_at, output_bytes, ends_monotonic) IS NOT NULL OR state IN ('running', 'blocked'))"
)


def storable(value: object) -> object:
    """SQLite refuses the lone surrogates that a file name or a model's text can hold."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def request_text(request: RunRequest, jobs: Sequence[JobRequest]) -> str:
    text = request.model_dump_json()
    return text if request.suits_version_1(jobs) else f'{{"{_NEWER}": {text}}}'


def request_from(text: str) -> RunRequest:
    fields = json.loads(text)
    return RunRequest.model_validate(fields.get(_NEWER, fields))


@cache
def worktree_codec() -> TypeAdapter[Worktree]:
    return TypeAdapter(Worktree)
