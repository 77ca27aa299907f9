"""What an agent's tool is."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from mur_mcp.config.units import problem_text
from mur_mcp.models import ToolSpec

# The most that a tool's answer adds to the conversation.
REPLY_BYTES = 16 * 1024


class ToolFailure(Exception):
    """The call failed; the model is told why, and goes on."""


@dataclass(frozen=True)
class Tool:
    """What the model is told of a tool, and what runs a call to it."""

    spec: ToolSpec
    run: Callable[[dict[str, Any]], Awaitable[str]]
    # A call that succeeds is progress even when it repeats the last one.
    advances: bool = False


class Arguments(BaseModel):
    """The base of each built-in tool's arguments."""

    model_config = ConfigDict(defer_build=True)


A = TypeVar("A", bound=Arguments)


def typed_tool(
    name: str, description: str, model: type[A], run: Callable[[A], Awaitable[str]], *, advances: bool = False
) -> Tool:
    async def validate_and_run(arguments: dict[str, Any]) -> str:
        try:
            parsed = model.model_validate(arguments)
        except ValidationError as error:
            raise ToolFailure(
                f"bad argument '{error.errors()[0]['loc'][0]}': {problem_text(error)}"
            ) from None
        return await run(parsed)

    return Tool(
        ToolSpec(name=name, description=description, input_schema=_schema(model)), validate_and_run, advances
    )


@cache
def _schema(model: type[Arguments]) -> dict[str, Any]:
    schema = model.model_json_schema()
    for part in (schema, *schema["properties"].values()):
        del part["title"]
    # The class's docstring is for us, not for the model.
    schema.pop("description", None)
    return schema
