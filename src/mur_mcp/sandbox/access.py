"""What may be done at a path. In a set of rules, the longest matching path decides."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

NONE, LIST, READ_FILES, EXECUTE, CHANGE = 0, 1, 2, 4, 8
READ = LIST | READ_FILES | EXECUTE
WRITE = READ | CHANGE

Rules = dict[str, int]


def inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parent_of(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def access_at(rules: Mapping[str, int], path: str) -> int:
    while path not in rules and path != "/":
        path = parent_of(path)
    return rules.get(path, NONE)


def common(first: Rules, second: Rules) -> Rules:
    """What both allow."""
    return {path: access_at(first, path) & access_at(second, path) for path in first | second}


def denying(rules: Rules, paths: Iterable[str]) -> Rules:
    """Closes these paths, whatever is granted within them."""
    for denied in paths:
        rules = {path: access for path, access in rules.items() if not inside(path, denied)} | {denied: NONE}
    return rules


def real(paths: Iterable[str | Path]) -> list[str]:
    return [os.path.realpath(os.path.expanduser(path)) for path in paths]
