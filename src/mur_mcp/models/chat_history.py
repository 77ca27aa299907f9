"""A conversation as chat messages, under the rules of the model that is to read it."""

import json

from mur_mcp.config.models import Model
from mur_mcp.models.draft import Json, wire_id
from mur_mcp.models.messages import Message, Request
from mur_mcp.models.providers import is_family, is_openai

_MISTRAL = "(mi[sx]|minis|magis|code|dev)s?tral"
# Google's value for a call that another model made.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def chat_messages(model: Model, request: Request) -> list[Json]:
    mistral, prefix = is_family(model, _MISTRAL), request.prefix
    ids = "[A-Za-z0-9]{9}" if mistral else ".{1,40}" if is_openai(model) else "(?s).+"
    messages = [_message(model, message, prefix, ids) for message in request.messages]
    said = [message for message in messages if message["role"] == "assistant"]
    # A model that wants its reasoning back wants it on every turn, even one that had none.
    if model.provider == "deepseek" or any("reasoning_content" in message for message in said):
        for message in said:
            message.setdefault("reasoning_content", " ")
    if model.provider == "gemini":
        for message in said:
            for call in message.get("tool_calls", ())[:1]:
                call.setdefault("extra_content", _NO_SIGNATURE)
    if mistral or is_family(model, "gemma"):
        messages = _alternating(messages)
    return [{"role": "system", "content": request.system}, *messages]


def _message(model: Model, message: Message, prefix: str, ids: str) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": wire_id(message.tool_call_id, ids), "content": message.text}
    private = message.private_for(model) or {}
    said: Json = {"role": message.role, "content": message.text, **private.get("message", {})}
    if message.prefix != prefix and is_family(model, "claude|anthropic"):
        said.pop("reasoning_details", None)
    calls = [
        {
            "id": wire_id(call.id, ids),
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            **private.get("calls", {}).get(call.id, {}),
        }
        for call in message.tool_calls
    ]
    return said | {"tool_calls": calls} if calls else said


def _alternating(messages: list[Json]) -> list[Json]:
    """For templates in which only the assistant's turn may come before the user's."""
    turns: list[Json] = []
    for message in messages:
        before = turns[-1]["role"] if turns and message["role"] == "user" else None
        if before == "user":
            turns[-1]["content"] += f"\n\n{message['content']}"
        else:
            turns += [{"role": "assistant", "content": "Noted."}, message] if before == "tool" else [message]
    return turns
