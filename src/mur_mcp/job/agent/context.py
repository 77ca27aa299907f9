"""How full the model's context is, and whether its server has cut a request without saying so."""

import json
import re
from collections.abc import Sequence

from mur_mcp.models import Message, Reply, Request

_CHARS_PER_TOKEN = 4
# Ollama cuts a prompt to no less than half of its smallest default context, of 2,048.
_LEAST_CUT_TOKENS = 1000
# A tokenizer gives nearly every word a token or more.
_TOKENS_PER_WORD = 0.9
_WORD = re.compile(r"\w+")


def as_text(message: Message) -> str:
    calls = "".join(
        f"\ncalls {call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in message.tool_calls
    )
    return f"{message.role}: {message.text}{calls}"


def _least_tokens(request: Request) -> int:
    texts = (request.system, *map(as_text, request.messages))
    return round(sum(len(_WORD.findall(text)) for text in texts) * _TOKENS_PER_WORD)


class ContextGauge:
    """Follows one conversation by the token counts of its replies."""

    def __init__(self) -> None:
        self.tokens = 0
        self._counted_messages = 0
        # How many more tokens than its words the conversation is known to have.
        self._surplus = 0

    def count(self, request: Request, reply: Reply) -> None:
        self.tokens = reply.input_tokens + reply.output_tokens
        self._counted_messages = len(request.messages) + 1

    def estimate(self, messages: Sequence[Message]) -> int:
        """The last count, and what has been added since. 0 before there is a count."""
        added = sum(len(message.text) for message in messages[self._counted_messages :])
        return self.tokens and self.tokens + added // _CHARS_PER_TOKEN

    def was_cut(self, request: Request, reply: Reply) -> bool:
        """Whether the server counted fewer tokens than the request must have had."""
        surplus = reply.input_tokens - _least_tokens(request)
        # Some templates show the tools only after a user's message.
        tools = sum(len(tool.model_dump_json()) for tool in request.tools) // 3
        if reply.input_tokens >= _LEAST_CUT_TOKENS and surplus < max(0, self._surplus - tools):
            return True
        self._surplus = max(self._surplus, surplus)
        return False
