"""An agent's messages, saved as each one is added so that any ending can be resumed."""

from collections.abc import Sequence
from pathlib import Path

from mur_mcp.files import write_whole
from mur_mcp.models.messages import Message, ToolCall

_INTERRUPTED = "The job was interrupted before this call finished. It may have run in part, or not at all."
_CONTINUE = "Continue from where you stopped."


def _line(message: Message) -> bytes:
    return message.model_dump_json(exclude_defaults=True).encode() + b"\n"


class Conversation:
    """Only ever added to, until it is compacted: providers sign and cache what came before."""

    def __init__(self, path: Path, task: str, message: str | None) -> None:
        self._path, self.task = path, task
        # What follows the last newline was cut by a crash.
        saved = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        self.messages = list(map(Message.model_validate_json, saved)) or [Message(role="user", text=task)]
        self.replace(self.messages)
        for call in self._unanswered():
            self.add(Message(role="tool", text=_INTERRUPTED, tool_call_id=call.id, is_error=True))
        if message or self.messages[-1].role == "assistant":
            self.tell(message or _CONTINUE)

    def add(self, message: Message) -> None:
        with self._path.open("ab") as file:
            file.write(_line(message))
        self.messages.append(message)

    def tell(self, text: str) -> None:
        self.add(Message(role="user", text=text))

    def replace(self, messages: Sequence[Message]) -> None:
        write_whole(self._path, b"".join(map(_line, messages)))
        self.messages = list(messages)

    def forget_reasoning(self) -> None:
        self.replace([message.model_copy(update={"private": ""}) for message in self.messages])

    def _unanswered(self) -> list[ToolCall]:
        answered = set()
        for message in reversed(self.messages):
            if message.role != "tool":
                return [call for call in message.tool_calls if call.id not in answered]
            answered.add(message.tool_call_id)
        return []
