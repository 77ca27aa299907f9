"""Last replies that only look like answers."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple


class NonAnswer(NamedTuple):
    """What the model did, and what it is told about it."""

    what: str
    reminder: str


_EMPTY = NonAnswer(
    "ended with an empty reply",
    "Your last reply was empty. Go on with the task, or if it is finished, say what you did.",
)
_CALL_AS_TEXT = NonAnswer(
    "wrote a tool call as text, which was not run",
    "Your last reply holds a tool call written as text, so nothing was run. "
    "Make it as a real tool call, or if the task is finished, say so in words.",
)

_THOUGHT = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)
# A fence that more text follows, or inline code: there the syntax is being talked about.
_QUOTED = re.compile(r"```(?:(?!```).)*```(?=\s*\S)|(?<!`)`[^`\n]+`(?!`)", re.DOTALL)
# How the chat templates of Qwen, Llama, Mistral, DeepSeek, Kimi, Gemma, gpt-oss and Claude open a call.
_MARKUP = re.compile(
    r"<(?:tool_call|function_calls?)>\s*(?:[{\[<]|\w+\s*[({<])|<function=[\w-]+|<invoke name=|"
    r"\[TOOL_CALLS\]\s*[\w\[]|<\|python_tag\|>|<.tool.calls?(?:.section)?.begin.>|<\|tool_call|"
    r"```tool_code|to=functions\.\w"
)
_JSON_NAME = re.compile(r'"(?:name|tool|tool_name|function)"\s*:\s*"([\w.-]+)"')
_JSON_ARGUMENTS = re.compile(r'"(?:arguments|parameters|args|input)"\s*:')
_LINE_OF_JSON = re.compile(r"^[ \t]*[{\[]", re.MULTILINE)
_PYTHON_CALL = re.compile(r"^\[?([\w-]+)\(\w+=.*\)\]?\Z", re.MULTILINE)
# A call stands at the end of a reply, and a search of all of a huge one would hold up the server.
_SEARCHED_CHARS, _MOST_STARTS = 1 << 17, 50


def non_answer(text: str, tools: Collection[str]) -> NonAnswer | None:
    text = _THOUGHT.sub("", text).strip()[-_SEARCHED_CHARS:]
    if not text:
        return _EMPTY
    if tools and (_MARKUP.search(_QUOTED.sub("", text)) or _ends_with_call(text, tools)):
        return _CALL_AS_TEXT
    return None


def _ends_with_call(text: str, tools: Collection[str]) -> bool:
    """Plain JSON or Python counts only where it is the reply's end, and names a tool on offer."""
    text = text.removesuffix("```").rstrip()
    if (python := _PYTHON_CALL.search(text.rpartition("\n")[2])) and python[1] in tools:
        return True
    starts = [match.end() - 1 for match in _LINE_OF_JSON.finditer(text)][:_MOST_STARTS]
    for start in (*starts, max(0, text.find("{"))):
        try:
            value = json.loads(text[start:], strict=False)
        except (ValueError, RecursionError):
            continue
        return _is_call(value, tools)
    named = _JSON_NAME.match(text.lstrip("[{ \n"))
    return bool(named and named[1] in tools and _JSON_ARGUMENTS.search(text))


def _is_call(value: object, tools: Collection[str]) -> bool:
    for wrapper in ("tool_calls", "function"):
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, dict) and isinstance(value.get(wrapper), dict | list):
            value = value[wrapper]
    if not isinstance(value, dict):
        return False
    named = any(str(value.get(key)) in tools for key in ("name", "tool", "tool_name", "function"))
    return named and any(key in value for key in ("arguments", "parameters", "args", "input"))
