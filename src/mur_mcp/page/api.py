"""What the page may ask. A request names a function in `op`, and its other fields are the arguments."""

import logging
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ArgsKwargs

from mur_mcp.errors import MurError, quoted, storage_error
from mur_mcp.page import actions, changes, logs, questions, turns, views
from mur_mcp.runs.supervisor import Supervisor

OPERATIONS: dict[str, Callable[..., Awaitable[Any]]] = {
    "runs": views.list_runs,
    "run": views.show_run,
    "job": views.show_job,
    "channel": views.show_channel,
    "turns": turns.read_steps,
    "log": logs.read_window,
    "search": logs.search,
    "cancel": actions.cancel,
    "resume": actions.resume,
    "restart": actions.restart,
    "type": actions.type_line,
    "changes": changes.list_changes,
    "files": changes.list_files,
    "compare": changes.compare,
    "apply": changes.apply,
    "undo": changes.undo,
    "discard": changes.discard,
    "question": questions.show_question,
    "answer": questions.answer,
    "grants": questions.list_grants,
    "revoke": questions.revoke,
}
_REMEDY = "correct the address, or reload the page"

log = logging.getLogger(__name__)


async def serve_request(supervisor: Supervisor, request: object) -> Any:
    """With the authority of `supervisor`. Raises nothing but MurError."""
    fields = dict(request) if isinstance(request, dict) else {}
    if (op := str(fields.pop("op", None))) not in OPERATIONS:
        raise MurError("E-ARG-001", f"bad op {quoted(op)}", _REMEDY)
    try:
        await supervisor.store.catch_up()
        changes.save_left_work(supervisor)
        return await _checked_call(op, ArgsKwargs((supervisor,), fields))
    except MurError:
        raise
    except OSError as error:
        raise storage_error(error) from None
    except Exception as error:
        log.exception("the page's %s failed", op)
        raise MurError("E-RUN-099", quoted(error, 300)) from None


def _checked_call(op: str, arguments: ArgsKwargs) -> Awaitable[Any]:
    try:
        return _adapter(op).validate_python(arguments)
    except ValidationError as error:
        problem = error.errors()[0]
        what = f"bad {quoted(problem['loc'][0])}: {problem['msg'][:200]}"
        raise MurError("E-ARG-001", what, _REMEDY) from None


@cache
def _adapter(op: str) -> TypeAdapter[Awaitable[Any]]:
    function: Any = OPERATIONS[op]
    return TypeAdapter(function, config=ConfigDict(arbitrary_types_allowed=True, strict=True))
