"""How an agent ends without an answer: replies that only look like one, and the stops of its own."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError
from mur_mcp.job.seam import TRUNCATION_MARK, Stop, Stopped, StopReason
from mur_mcp.models.messages import ModelReply
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import one_line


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


@dataclass(frozen=True)
class AgentStops:
    """Words each stop of one agent, with the remedy for the place that set its bound."""

    capsule: Capsule
    resume_with: str

    def stop(self, reason: StopReason, remedy: str = "") -> Stop:
        return Stop(reason, f"{remedy and remedy + ', or '}continue it: {self.resume_with}")

    def _raise(self, key: str) -> str:
        if self.capsule.origin == "bundled":
            return f"raise capsules.{self.capsule.name}.inference.{key} in config.yaml"
        return f"raise inference.{key} in {self.capsule.file}"

    def out_of_turns(self) -> Stop:
        return self.stop("max_turns", self._raise("max_turns"))

    def interrupted(
        self, output: OutputLog, variable: str | None = None, seconds: float | None = None, error: str = ""
    ) -> Stop:
        """Marks the output as cut. `variable` names the silence bound that bit; `error` is the provider's."""
        output.write_text(f"\n{TRUNCATION_MARK}" if output.total else TRUNCATION_MARK)
        if error or variable is None or seconds is None:
            closed = "the connection closed early, within MUR_LLM_IDLE_TIMEOUT_SECS"
            why = f"the provider {error} in mid-reply" if error else closed
            return Stop("stream_interrupted", f"{why}; continue it: {self.resume_with}")
        key = variable.removeprefix("MUR_LLM_").lower()
        if getattr(self.capsule.inference, key) is None:
            return self.stop("stream_interrupted", f"raise it: {variable}={seconds * 2:g}")
        return self.stop("stream_interrupted", f"{self._raise(key)}, which overrides {variable}")

    def require_whole(self, reply: ModelReply, output: OutputLog) -> None:
        match reply.ending:
            case "interrupted":
                variable, seconds = reply.silence or (None, None)
                raise Stopped(self.interrupted(output, variable, seconds, reply.provider_error))
            case "max_tokens" if reply.context_full:
                remedy = "the reply filled the model's context; use a larger one"
                raise Stopped(self.stop("max_tokens", remedy))
            case "max_tokens":
                inference, remedy = self.capsule.inference, "raise the model's max_tokens in models.yaml"
                own = (inference.max_tokens or inference.model) and self.capsule.origin != "profile"
                raise Stopped(self.stop("max_tokens", self._raise("max_tokens") if own else remedy))
            case "refusal":
                what = f"the model declined the task: {one_line(reply.message.text, 200) or reply.detail}"
                raise MurError("E-RUN-007", what, "reword it, or use another model")
