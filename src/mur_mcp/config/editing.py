"""Changing a YAML file in place: atomically, keeping its comments and order."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.util import load_yaml_guess_indent

from mur_mcp.config import yaml_file
from mur_mcp.config.catalog import Catalog, Entry
from mur_mcp.config.home import Home
from mur_mcp.config.limits import Key, Limits
from mur_mcp.config.manifest import Policy
from mur_mcp.errors import MurError
from mur_mcp.files import locked, real, write_whole

_OLD_LOOP_KEYS: dict[str, Key] = {"budget_usd": "cost_usd", "deadline": "deadline"}


@dataclass(frozen=True)
class Place:
    """A mapping inside a file."""

    file: Path
    keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, entry: Entry, overrides_key: str, home: Home) -> "Place":
        """Changes go to config.yaml for a file that an upgrade replaces, or that is overridden there."""
        overridden = getattr(Catalog(home).settings, overrides_key).get(entry.name)
        in_config = entry.origin in ("bundled", "installed") or (overridden and entry.origin == "capsule")
        return cls(home.config, (overrides_key, entry.name)) if in_config else cls(entry.file)


def set_limits(place: Place, changes: Mapping[Key, str | float | None]) -> None:
    """Sets each key, or removes it where the value is None."""

    def change(block: CommentedMap) -> None:
        limits, loop = _child(block, "limits"), block.get("loop") or {}
        for old, key in _OLD_LOOP_KEYS.items():
            if value := loop.pop(old, None):
                limits.setdefault(key, value)
        for key, value in changes.items():
            if value is None:
                limits.pop(key, None)
            else:
                limits[key] = value
        yaml_file.check(Limits, dict(limits), place.file)
        if not limits:
            del block["limits"]

    _edit(place, change)


def set_policy(place: Place, tool: str, policy: Policy) -> None:
    def change(block: CommentedMap) -> None:
        holder, key = _child(block, "entitlements"), "tools"
        if isinstance(holder.get(key), dict):
            holder, key = holder[key], "replace"
        holder[key] = holder.get(key) or []
        for rule in holder[key]:
            if rule["pattern"] == tool:
                rule["policy"] = policy
                return
        holder[key].append({"pattern": tool, "policy": policy})

    _edit(place, change)


def set_value(place: Place, keys: tuple[str, ...], value: object) -> None:
    _edit(Place(place.file, place.keys + keys[:-1]), lambda block: block.update({keys[-1]: value}))


def _child(block: CommentedMap, key: str) -> Any:
    # A mapping shared through an anchor is copied, or the change would reach its other users.
    if block.get(key) is None or block[key].yaml_anchor():
        block[key] = CommentedMap(block.get(key) or {})
    return block[key]


def _nest_dotted_keys(block: CommentedMap) -> None:
    """Left as it is, such a key would outweigh the edit."""
    for dotted in [key for key in block if isinstance(key, str) and "." in key]:
        *parents, last = dotted.split(".")
        reduce(_child, parents, block)[last] = block.pop(dotted)


def _edit(place: Place, change: Callable[[CommentedMap], None]) -> None:
    file = real(place.file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with locked(file.parent):
            content, mode = (
                (yaml_file.read_bytes(file), file.stat().st_mode) if file.exists() else (b"", 0o600)
            )
            yaml_file.parse(content, file)
            write_whole(file, _changed(content, place.keys, change).encode(), mode=mode, durable=True)
    except OSError as error:
        what = f"cannot be written: {error.strerror}"
        raise MurError("E-STO-004", what, f"check {file} and its disk", file.name) from None


def _changed(content: bytes, keys: tuple[str, ...], change: Callable[[CommentedMap], None]) -> str:
    original = content.decode(yaml.reader.Reader(content).encoding or "utf-8").lstrip("\ufeff")
    text = original.replace("\r\n", "\n")
    editor = YAML()
    editor.preserve_quotes, editor.width = True, 4096
    _, indent, dash_offset = load_yaml_guess_indent(text)
    editor.indent(sequence=indent or 2, offset=dash_offset or 0)
    document = editor.load(text)
    # A file of comments alone loads as nothing, so they are carried over as text.
    output = io.StringIO()
    if document is None:
        document = CommentedMap()
        output.write(f"{text.rstrip()}\n".lstrip())
    _nest_dotted_keys(document)
    block = reduce(_child, keys, document)
    _nest_dotted_keys(block)
    change(block)
    editor.dump(document, output)
    return output.getvalue().replace("\n", "\r\n" if "\r\n" in original else "\n")
