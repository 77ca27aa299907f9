"""Guessing from a command line which paths it means."""

import glob
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

_REDIRECTION = re.compile(r"&?[<>]+[&|]?")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *['"]?(\w+)['"]?(.*)(?s:.*?)(?:^\t*\1$|\Z)""", re.MULTILINE)
_EXPANSION = re.compile(r"\$?\{[^}]*\}|\$\w+")
_KEYWORDS = ("if", "then", "else", "elif", "while", "until", "do", "{", "!", "time")
_MOST_WORDS = 1000


def simple_commands(line: str) -> Iterator[tuple[str, list[str]]]:
    """The folder to which `cd` has led, and the words of each. A redirection comes as `tee` or `cat`."""
    line = _HERE_DOCUMENT.sub(r"\2", line)
    lexer = shlex.shlex(line.replace("\n", "\n; ") + "\n;", posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    # One for the shell, and one for each subshell that is open.
    folders, words = [""], list[str]()
    with suppress(ValueError):
        for word in islice(lexer, _MOST_WORDS):
            if _REDIRECTION.fullmatch(word):
                words = words[:-1] if words and words[-1].isdecimal() else words
                yield folders[-1], ["tee" if word.rstrip("|").endswith(">") else "cat", next(lexer, "")]
                continue
            if word.strip(";&|()<>"):
                words += [word] * bool(words or word not in _KEYWORDS)
                continue
            if words:
                yield folders[-1], words
            if words and words[0] in ("cd", "pushd", "popd"):
                # No path is made of a word with a variable in it.
                is_known = len(words) > 1 and not words[1].startswith("-")
                folders[-1] = seen_from(folders[-1], words[1] if is_known else "$OLDPWD")
            folders = folders[: -word.count(")") or None] or folders[:1]
            folders, words = folders + folders[-1:] * word.count("("), []


def seen_from(folder: str, word: str) -> str:
    return word if word.startswith(("~", "$")) or ":/" in word else word and os.path.join(folder, word)


def removes_git_folder(line: str, cwd: Path, git_folder: Path) -> bool:
    """Whether an `rm` or an `mv` names it, or a folder around it. A variable may stand for any plain name."""
    for folder, (program, *words) in simple_commands(line):
        for word in {"rm": words, "mv": words[:-1]}.get(os.path.basename(program), ()):
            named = _EXPANSION.sub("*", os.path.expanduser(seen_from(folder, word)))
            pattern = Path(os.path.normpath(os.path.join(glob.escape(str(cwd)), named)))
            if word and (pattern.name == ".git" or _leads_to(pattern.parts, git_folder.parts)):
                return True
    return False


def _leads_to(patterns: tuple[str, ...], names: tuple[str, ...]) -> bool:
    """As in the shell, no wildcard matches a leading dot."""
    return len(patterns) <= len(names) and all(
        fnmatchcase(name, pattern) and (pattern[0] == "." or name[0] != ".")
        for pattern, name in zip(patterns, names, strict=False)
    )
