"""What the real providers reject, as their manuals and the public reports of their errors have it."""

import hashlib
import json
import re
from itertools import pairwise


def signature(body, turns_before, thinking):
    """Claude's covers the thought, the model, the system prompt, the tools and the earlier messages."""
    earlier = (body.get("messages") or [])[:turns_before]
    bound = [thinking, body["model"], body.get("system"), body.get("tools"), earlier]
    return hashlib.sha256(json.dumps(bound).encode()).hexdigest()


def faults(asked):
    tools = [tool.get("function", tool) for tool in asked.body.get("tools", ())]
    names = [tool["name"] for tool in tools]
    if len(set(names)) < len(names) or len(names) > 128:
        yield "tools: names must be unique, and at most 128"
    for tool in tools:
        schema = tool.get("parameters") or tool["input_schema"]
        if not re.fullmatch("[A-Za-z0-9_-]{1,64}", tool["name"]):
            yield f"tools: invalid name {tool['name']}"
        if schema.get("type") != "object" or "properties" not in schema:
            yield "tools: a schema must be an object with properties"
        if schema.keys() & {"anyOf", "oneOf", "allOf"}:
            yield "tools: a schema may not have anyOf, oneOf or allOf at the top level"
    yield from {"chat": _chat, "messages": _messages, "responses": _responses}[asked.api](asked)


def _messages(asked):
    body, waiting, seen = asked.body, [], set()
    most = 8192 if "haiku" in body["model"] else 128_000
    if body["max_tokens"] > most:
        yield f"max_tokens: {body['max_tokens']} > {most}, which is the maximum allowed number of tokens"
    for number, turn in enumerate(body["messages"]):
        blocks = turn["content"]
        if [block.get("tool_use_id") for block in blocks[: len(waiting)]] != waiting:
            yield f"messages.{number}: tool_use ids were found without tool_result blocks immediately after"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for call_id in waiting:
            if call_id in seen or not re.fullmatch("[A-Za-z0-9_-]+", call_id):
                yield f"messages.{number}: tool_use ids must be unique, and match the pattern"
            seen.add(call_id)
        for block in blocks:
            if block["type"] == "text" and not block["text"].strip():
                yield f"messages.{number}: text content blocks must contain non-whitespace text"
            signed = block["type"] == "thinking" and asked.provider == "anthropic"
            if signed and block["signature"] != signature(body, number, block["thinking"]):
                yield f"messages.{number}: Invalid `signature` in `thinking` block. It is bound to another"
    if waiting:
        yield "messages: the last tool_use has no tool_result"


def _responses(asked):
    calls, outputs = (
        [item["call_id"] for item in asked.messages if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    if calls != outputs or len(set(calls)) < len(calls):
        yield "No tool output found for function call"
    if any(len(call_id) > 64 for call_id in calls):
        yield "call_id: string too long"
    if asked.body.keys() & {"max_tokens", "max_completion_tokens"}:
        yield "Unknown parameter"


def _chat(asked):
    waiting = []
    for message in asked.messages:
        calls = message.get("tool_calls", ())
        if message["role"] == "tool" and waiting[:1] != [message["tool_call_id"]]:
            yield "a message with role 'tool' must answer a preceding call"
        if message["role"] != "tool" and waiting:
            yield "an assistant message with 'tool_calls' must be followed by tool messages"
        if message["role"] == "assistant" and not (message["content"] or calls):
            yield "an assistant message must have either content or tool_calls"
        waiting = waiting[1:] if message["role"] == "tool" else [call["id"] for call in calls]
    said = [(n, message) for n, message in enumerate(asked.messages) if message["role"] == "assistant"]
    if rules := _BY_PROVIDER.get(asked.provider):
        yield from rules(asked.body, said)


def _ids(said):
    return [call["id"] for _, message in said for call in message.get("tool_calls", ())]


def _openai_reasoning(body, said):
    if "max_tokens" in body:
        yield "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    if any(len(call_id) > 40 for call_id in _ids(said)):
        yield "tool_calls.id: string too long"


def _mistral(body, said):
    if extra := body.keys() & {"max_completion_tokens", "stream_options"}:
        yield f"Extra inputs are not permitted: {extra}"
    if any("reasoning_content" in message for _, message in said):
        yield "Extra inputs are not permitted: reasoning_content"
    if not all(re.fullmatch("[A-Za-z0-9]{9}", call_id) for call_id in _ids(said)):
        yield "Tool call id must be a-z, A-Z, 0-9, with a length of 9."
    for before, after in pairwise(message["role"] for message in body["messages"]):
        if after == "user" and before in ("tool", "user"):
            yield f"Unexpected role 'user' after role '{before}'"


def _deepseek(body, said):
    if "tools" in body and not all(message.get("reasoning_content") for _, message in said):
        yield "The `reasoning_content` in the thinking mode must be passed back to the API."


def _gemini(body, said):
    if any("extra_content" not in call for _, message in said for call in message.get("tool_calls", ())[:1]):
        yield "Function call is missing a thought_signature"


def _openrouter(body, said):
    for number, message in said:
        for block in message.get("reasoning_details", ()):
            if block.get("signature") != signature(body, number, block.get("text")):
                yield "Invalid `signature` in `thinking` block"


_BY_PROVIDER = {
    "azure": _openai_reasoning,
    "gateway": _openai_reasoning,
    "mistral": _mistral,
    "deepseek": _deepseek,
    "gemini": _gemini,
    "openrouter": _openrouter,
}
