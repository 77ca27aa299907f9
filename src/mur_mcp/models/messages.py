"""A conversation, in no provider's format."""

import hashlib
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
    """A call that the model made, whole."""

    id: str
    name: str
    arguments: dict[str, Any]

    def as_function(self) -> dict[str, str]:
        return {"name": self.name, "arguments": json.dumps(self.arguments)}


class ToolSpec(_Frozen):
    """A tool as the model is told of it."""

    name: str
    description: str
    input_schema: dict[str, Any]

    def as_function(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.input_schema}


class Message(_Frozen):
    """One turn, or one tool's result."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    # Of the process that a tool ran. It is for the job's readers; the model finds it in the text.
    exit_code: int | None = None
    # Reasoning and signatures, as JSON. Only the model that wrote them accepts them, and it insists on them.
    private: str = ""
    author: str = ""
    # The `ModelRequest.prefix` that it answered. Claude's signatures are valid only under that one.
    prefix: str = ""

    def private_for(self, model: Model) -> Any:
        return json.loads(self.private) if self.private and self.author == author_of(model) else None


def author_of(model: Model) -> str:
    return f"{model.provider}/{model.api or ''}/{model.model}"


class ModelRequest(NamedTuple):
    """All that a model is shown."""

    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]

    @property
    def prefix(self) -> str:
        """A digest of all that comes before the messages."""
        tools = [(tool.name, tool.description, tool.input_schema) for tool in self.tools]
        return hashlib.sha256(json.dumps([self.system, tools]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class ModelReply:
    """What a model answered, and how the answer ended."""

    # Holds tool calls only when `ending` is tool_call.
    message: Message
    ending: Ending
    model: Model
    input_tokens: int
    output_tokens: int
    detail: str = ""
    # The variable and the seconds of the silence bound that cut it, if one did.
    silence: tuple[str, float] | None = None
    # What the provider said when it broke the reply off, if it said anything.
    provider_error: str = ""
    # With `max_tokens`: it was the context that ran out, not the bound on the reply.
    context_full: bool = False


class ReplyListener(Protocol):
    """Hears of a reply while it arrives."""

    def text(self, delta: str) -> None: ...

    def spent(self, usd: float) -> None: ...

    def retrying(self, model: Model, why: str) -> None: ...

    def waiting(self, what: str) -> None:
        """Told of each pause before another attempt, and given "" when the pause is over."""


class ContextOverflow(MurError):
    """The request is longer than the model's context."""


class ReasoningRefused(MurError):
    """The provider no longer accepts reasoning that it signed, as after a change of account."""
