"""Reading one YAML file: bounded, and refusing what could be read two ways."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from mur_mcp.errors import MurError, quoted

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 256 * 1024, 20_000, 32

_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_ALWAYS_TEXT = {"name", "version", "model", "description"}


class _Loader(yaml.SafeLoader):
    """Leaves `off`, `010`, `1:30` and dates as text, for the field's own type to read."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"({form})$")) for tag, form in _PLAIN_SCALARS.items()]
    }

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._values = self._depth = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        mark, before = self.get_mark(), self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested deeper than {MAX_DEPTH} levels", problem_mark=mark)
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias counts as all that it stands for; one inside its own anchor is endless.
        self._values += self._sizes.get(id(node), MAX_VALUES) if is_alias else 1
        if self._values > MAX_VALUES:
            problem = f"too large: more than {MAX_VALUES} values once aliases are expanded"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        self._sizes.setdefault(id(node), self._values - before)
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _settle_keys(node)
        return node


def _settle_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
        if key.value in seen:
            raise yaml.MarkedYAMLError(
                problem=f"duplicate key {quoted(key.value)}", problem_mark=key.start_mark
            )
        seen.add(key.value)
        if key.value != "<<":
            key.tag = _Loader.DEFAULT_SCALAR_TAG
        if key.value in _ALWAYS_TEXT and value.tag.endswith((":int", ":float", ":bool")):
            value.tag = _Loader.DEFAULT_SCALAR_TAG


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise MurError("E-MAN-002", "there is no such file", f"create {path}", path.name)
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise MurError("E-MAN-002", f"cannot be read: {error.strerror}", f"check {path}", path.name) from None
    if len(content) > MAX_BYTES:
        raise MurError("E-MAN-002", f"too large: over {MAX_BYTES // 1024} KiB", f"shorten {path}", path.name)
    return content


@lru_cache(maxsize=512)
def parse(content: bytes, path: Path) -> dict[str, Any]:
    """The file's top-level mapping. It is cached by content, so callers must not change it."""
    try:
        data = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = str(error.problem)
        if "'\\t'" in problem:
            problem = "a tab stands where YAML allows only spaces"
        where = f"line {mark.line + 1}: " if mark else ""
        before, pasted, _ = ((mark and mark.buffer) or "").partition(":\N{NO-BREAK SPACE}")
        if pasted:
            where, problem = f"line {len(f'{before}:'.splitlines())}: ", "a no-break space follows the colon"
        raise MurError("E-MAN-002", where + problem, f"correct {path}", path.name) from None
    except yaml.reader.ReaderError as error:
        what = f"not UTF-8 or UTF-16 text at position {error.position}"
        raise MurError("E-MAN-002", what, f"save {path} as UTF-8", path.name) from None
    except (ValueError, LookupError, AttributeError, TypeError) as error:  # what PyYAML's constructors raise
        raise MurError(
            "E-MAN-002", f"a value does not fit its tag: {error}", f"correct {path}", path.name
        ) from None
    if not isinstance(data, dict | None):
        raise MurError("E-MAN-002", "must hold `key: value` lines", f"correct {path}", path.name)
    return nested(data or {})


def read(path: Path) -> dict[str, Any]:
    return parse(read_bytes(path), path)


def nested(data: dict[str, Any]) -> dict[str, Any]:
    """Reads `a.b: 1`, which is how messages and docs name a key, as `a: {b: 1}`."""
    result = {key: value for key, value in data.items() if "." not in key}
    for key, value in data.items():
        if "." in key:
            for part in reversed(key.split(".")[:MAX_DEPTH]):
                value = {part: value}
            result = merged(result, value)
    return result


def merged(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; anything else in `override` replaces the base's value."""
    result = dict(base)
    for key, value in override.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_mappings else value
    return result
