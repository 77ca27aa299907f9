"""From a YAML file to a frozen model: finding it, reading it within bounds, and checking it.

A file that is nearly named right, or could be read two ways, is refused, since it may hold a restriction.
What has been checked is remembered by the file's content.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from mur_mcp.config.units import problem_text
from mur_mcp.errors import MurError, nearest, quoted, warning


class Section(BaseModel):
    """A frozen block, in which a blank value is an absent one."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    # Keys of the format that have no effect here; each draws a warning.
    unimplemented: ClassVar[frozenset[str]] = frozenset()
    # Keys that belong to another program that shares the file.
    foreign: ClassVar[frozenset[str]] = frozenset()
    # True where the format's owner has many more keys than are documented.
    open_ended: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _blank_means_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Bounds(Section):
    """A block of limits, where a misspelt key would be no limit at all."""

    @model_validator(mode="before")
    @classmethod
    def _no_unknown_key(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields and data[key] is not None:
                meant = nearest(key, cls.model_fields)
                raise ValueError(f"unknown key {quoted(key)}, and a misspelt bound is no bound; {meant}")
        return data


WORD = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
NAME = re.compile(WORD)


def names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(folder))
    return []


def _misnamed(wanted: Path) -> Path | None:
    """The same name in other letter cases, with .yml, or with the endings that editors add."""
    spellings = re.compile(rf" *{wanted.stem}(\.ya?ml)+(\.txt)? *", re.IGNORECASE)
    for name in names_in(wanted.parent):
        if name != wanted.name and spellings.fullmatch(name):
            # The usual macOS file system has no letter case.
            with suppress(OSError):
                if wanted.samefile(wanted.with_name(name)):
                    continue
            return wanted.with_name(name)
    return None


def refuse_misnamed(wanted: Path) -> None:
    if found := _misnamed(wanted):
        verb = "merge it into" if os.path.lexists(wanted) else "rename it to"
        raise MurError("E-MAN-002", f"is not read: only {wanted.name} is", f"{verb} {wanted}", found.name)


def files_named(file_name: str, folder: Path, name: str | None) -> Iterator[Path]:
    """`folder/NAME/file_name` for each NAME, or the one given, where that file is or is meant to be."""
    for each in [name] if name and NAME.fullmatch(name) else names_in(folder):
        if name in (None, each) and not each.startswith("."):
            file = folder / each / file_name
            if os.path.lexists(file) or _misnamed(file):
                yield file


def unread_files(file_name: str, folder: Path) -> Iterator[Path]:
    """YAML in one of $MUR_HOME's own folders that no entry is made from."""
    for each in (folder / name for name in names_in(folder) if not name.startswith(".")):
        names = [] if os.path.lexists(each / file_name) or _misnamed(each / file_name) else names_in(each)
        for path in (each, *(each / name for name in names)):
            if path.suffix.lower() in (".yaml", ".yml") and os.path.isfile(path):
                yield path


MAX_BYTES, MAX_VALUES, MAX_DEPTH = 256 * 1024, 20_000, 32

_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_ALWAYS_TEXT = {"name", "version", "model", "description"}
# The lists that take something away, by the block that holds them.
_RESTRICTIONS = {
    "filesystem": ("deny", "read_only"),
    "shell": ("strip_env",),
    "entitlements": ("tools",),
    "": ("rules",),
}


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


def _invalid(path: Path, what: str, code: str = "E-MAN-002") -> MurError:
    return MurError(code, what, f"correct {path}", path.name)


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
        raise _invalid(path, where + problem) from None
    except yaml.reader.ReaderError as error:
        what = f"not UTF-8 or UTF-16 text at position {error.position}"
        raise MurError("E-MAN-002", what, f"save {path} as UTF-8", path.name) from None
    except (ValueError, LookupError, AttributeError, TypeError) as error:  # what PyYAML's constructors raise
        raise _invalid(path, f"a value does not fit its tag: {error}") from None
    if not isinstance(data, dict | None):
        raise _invalid(path, "must hold `key: value` lines")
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


def merged(base: dict[str, Any], override: dict[str, Any], block: str = "") -> dict[str, Any]:
    """Mappings merge key by key, restrictions add up, and an empty value changes nothing."""
    result = dict(base)
    for key, value in override.items():
        own = base.get(key)
        if isinstance(value, dict) and isinstance(own, dict):
            result[key] = merged(own, value, key)
        elif (
            key in _RESTRICTIONS.get(block, ()) and isinstance(value, list) and isinstance(own, list | tuple)
        ):
            result[key] = [*own, *value]
        elif key not in base or value not in (None, ""):
            result[key] = value
    return result


S = TypeVar("S", bound=Section)

_STALE_KEYS = {
    ("hitl", "max_iterations"): "limits.deadline or limits.stuck",
    ("loop", "max_iterations"): "limits.deadline or limits.stuck",
    ("hitl", "max_tokens"): "limits.cost_usd",
}
# Where unknown keys are usual, only one this close to a known key is taken for a slip.
_MISSPELT = 0.88
_OWN_CODES = {"capabilities.network.allow": "E-CAP-001", "capabilities.filesystem.scope": "E-CAP-002"}


@dataclass(frozen=True)
class Checked(Generic[S]):
    """A file's model, with what was unknown or stale in it."""

    value: S
    warnings: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()


def stale_line(key: str, value: object, place: object, instead: str) -> str:
    return f"stale: {key}: {value} in {place} — IGNORED — use {instead}"


def load(model: type[S], path: Path) -> Checked[S]:
    return cast(Checked[S], _load(model, read_bytes(path), path))


def load_optional(model: type[S], path: Path) -> Checked[S]:
    refuse_misnamed(path)
    return load(model, path) if os.path.lexists(path) else cast(Checked[S], _load(model, b"", path))


@lru_cache(maxsize=512)
def _load(model: type[Section], content: bytes, path: Path) -> Checked[Section]:
    return check(model, parse(content, path), path)


def check(model: type[S], data: dict[str, Any], path: Path) -> Checked[S]:
    try:
        value = model.model_validate(data)
    except ValidationError as error:
        raise _explain(error, path) from None
    except (TypeError, AttributeError, OverflowError, RecursionError) as error:  # from a validator of ours
        raise _invalid(path, f"a value has the wrong shape: {error}", "E-MAN-003") from None
    stale = tuple(
        stale_line(f"{block}.{key}", data[block][key], path, instead)
        for (block, key), instead in _STALE_KEYS.items()
        if isinstance(data.get(block), dict) and key in data[block]
    )
    return Checked(value, tuple(_unused_keys(value, data, "", path)), stale)


def _explain(error: ValidationError, path: Path) -> MurError:
    first = error.errors()[0]
    parts = [part for part in first["loc"] if isinstance(part, str)]
    key = ".".join(parts)
    if first["type"] == "missing":
        return MurError("E-MAN-001", f"missing required field '{key}'", f"add it to {path}", path.name)
    subject = "capability config" if "capabilities" in parts else "value"
    problems = {"model_type": "must hold `key: value` lines", "tuple_type": "must be a list"}
    problem = problems.get(first["type"]) or problem_text(error)
    what = f"invalid {subject} for '{key}': {problem}" if key else problem
    return MurError(_OWN_CODES.get(key, "E-MAN-003"), what, f"correct it in {path}", path.name)


def _unused_keys(value: object, data: object, prefix: str, path: Path) -> Iterator[str]:
    if isinstance(value, tuple) and isinstance(data, list):
        for item, raw in zip(value, data, strict=False):
            yield from _unused_keys(item, raw, prefix, path)
    elif isinstance(value, dict) and isinstance(data, dict):
        for key, item in value.items():
            yield from _unused_keys(item, data.get(key), f"{prefix}{key}.", path)
    elif isinstance(value, Section) and isinstance(data, dict):
        fields = type(value).model_fields
        for key, raw in data.items():
            name = quoted(prefix + key)
            if key in value.unimplemented:
                yield warning("W-MAN-001", f"{name} is not implemented", f"remove it from {path}", path.name)
            elif key in fields:
                yield from _unused_keys(getattr(value, key), raw, f"{prefix}{key}.", path)
            elif key not in value.foreign and (
                not value.open_ended or get_close_matches(key, fields, 1, _MISSPELT)
            ):
                yield warning("W-SEC-019", f"unknown key {name}", f"{_meant(key, value)} ({path})", path.name)


def _meant(key: str, section: Section) -> str:
    """A key is misplaced by one indent as often as it is misspelt."""
    fields = type(section).model_fields
    for name in fields:
        if isinstance(inner := getattr(section, name), Section) and key in type(inner).model_fields:
            return f"move it under `{name}`"
    return nearest(key, fields)
