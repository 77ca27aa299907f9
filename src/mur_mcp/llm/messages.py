"""A conversation, in no provider's format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict

from mur_mcp.config.models import Model
from mur_mcp.errors import MurError

Ending = Literal["end_turn", "tool_call", "max_tokens", "interrupted", "refusal", "paused", "bad_call"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class ToolCall(_Frozen):
    id: str
    name: str
    arguments: dict[str, Any]


class ToolSpec(_Frozen):
    name: str
    description: str
    input_schema: dict[str, Any]


class Message(_Frozen):
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    # Reasoning and signatures, as JSON. Only the model that wrote them accepts them, and it insists on them.
    private: str = ""
    author: str = ""

    def private_for(self, model: Model) -> Any:
        return json.loads(self.private) if self.private and self.author == author_of(model) else None


def author_of(model: Model) -> str:
    return f"{model.provider}/{model.api or ''}/{model.model}"


class Request(NamedTuple):
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]


@dataclass(frozen=True)
class Reply:
    # Holds tool calls only when `ending` is tool_call.
    message: Message
    ending: Ending
    model: Model
    input_tokens: int
    output_tokens: int
    detail: str = ""
    # The variable of the silence bound that cut it, if one did.
    bound: str | None = None
    bound_seconds: float | None = None


class Listener(Protocol):
    def text(self, delta: str) -> None: ...

    def spent(self, usd: float) -> None: ...

    def retrying(self, model: Model, why: str) -> None: ...


class ContextOverflow(MurError):
    pass
