"""Tool calls out of chat deltas, from servers that each bend the format in their own way."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from mur_mcp.models.draft import CallDraft, Json

_DECODER = json.JSONDecoder()


@dataclass
class ChatCall(CallDraft):
    """A call with its arguments as they arrived, and what must go back with it."""

    index: object = None
    fragments: list[str] = field(default_factory=list)
    extra_content: Any = None

    @property
    def has_arguments(self) -> bool:
        """Whether they are whole. An empty object is also what some servers open a call with."""
        return _one_object(self.fragments) not in (None, "{}")


class CallAssembler:
    """Decides which call each fragment belongs to. An index or an id may be absent, repeated or changed."""

    def __init__(self) -> None:
        self._calls: list[ChatCall] = []
        self._by_index: dict[object, ChatCall] = {}
        self._latest: ChatCall | None = None

    def take(self, part: Json) -> int:
        """Returns how many characters the model produced for it."""
        function, index = part.get("function") or {}, part.get("index")
        # Mistral's word for no id is "null".
        given_id = "" if part.get("id") in (None, "null") else str(part["id"])
        name, arguments = function.get("name") or "", function.get("arguments")
        fragment = (
            arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)
        )
        if not (given_id or name or fragment or part.get("extra_content")):
            return 0
        call = self._continued(index, given_id, name, fragment)
        if call is None:
            self._calls.append(call := ChatCall(index=index))
        call.id = call.id or given_id
        call.name = name if name.startswith(call.name) else call.name + name
        call.fragments += [fragment] if fragment else []
        call.extra_content = part.get("extra_content") or call.extra_content
        self._latest = self._by_index[index] = call
        return len(name) + len(fragment)

    def _continued(self, index: object, given_id: str, name: str, fragment: str) -> ChatCall | None:
        same_id = next((call for call in reversed(self._calls) if given_id and call.id == given_id), None)
        if index is not None and index not in self._by_index:
            if name or (given_id and not fragment):
                announced = same_id and same_id.name == name and not same_id.fragments
                return same_id if announced else None
            return same_id or (None if given_id or fragment.startswith("{") else self._latest)
        known = same_id or self._latest if index is None else self._by_index[index]
        if known is None or not name or not known.name:
            return known
        other_id = bool(given_id and known.id and given_id != known.id)
        if name != known.name:
            # A name can come in pieces too, before any arguments.
            return None if other_id or known.fragments else known
        starts_anew = fragment.lstrip().startswith("{") or (not fragment and (other_id or not given_id))
        whole = starts_anew and (_one_object(known.fragments) if other_id else known.has_arguments)
        return None if whole and (fragment or other_id or index is None) else known

    def finished(self) -> list[ChatCall]:
        """Without the copies that some servers add. Arguments that are no one object stay as they came."""
        calls: dict[object, ChatCall] = {}
        for call in self._calls:
            call.arguments = _one_object(call.fragments) or "".join(call.fragments)
            identity = call.id or (id(call) if call.index is None else call.index)
            calls.setdefault((identity, call.name, call.arguments), call)
        return list(calls.values())


def _one_object(fragments: list[str]) -> str | None:
    """The fragments joined, or the last where each repeats the one before and adds to it."""
    cumulative = all(later.startswith(earlier) for earlier, later in pairwise(fragments))
    for text in ("".join(fragments), *(fragments[-1:] if cumulative else ())):
        try:
            values = _values(text)
        except (ValueError, RecursionError):
            continue
        objects = {json.dumps(value): value for value in values if value not in (None, {})}
        if values and len(objects) <= 1 and all(isinstance(value, dict) for value in objects.values()):
            return next(iter(objects), "{}")
    return None


def _values(text: str) -> list[Any]:
    """JSON values that follow one another, each decoded twice if it was encoded twice."""
    values = []
    while text := text.lstrip():
        value, end = _DECODER.raw_decode(text)
        values.append(json.loads(value or "{}") if isinstance(value, str) else value)
        text = text[end:]
    return values
