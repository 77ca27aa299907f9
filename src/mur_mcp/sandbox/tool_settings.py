"""The user's settings for package managers and git, as copies without their secrets."""

import json
import os
import re
import subprocess
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

SECRET_NAME = re.compile(
    r"^AWS_(?!CA_BUNDLE$)|(^|[^a-z])(key(file)?|auth|pass|credentials?|cookie(file)?)([^a-z]|$)"
    r"|(?<!by)pass$|api_?key|token|secret|passw(or)?d|passphrase|authident|privatekey|sslkey|(extra|http)headers?",
    re.IGNORECASE,
)
# `ssh://git@host` names an account. Before any other host, even a lone word can be a token.
_LOGIN = re.compile(r"""(?<=://)(?<!ssh://)[^/\s"'<>]+@|(?<![^\s="'])[\w.%-]+:[^/\s"'<>]+@(?=[\w.-]+:\d)""")
_QUERY = re.compile(r"""(?i)([?&][\w-]*(?:token|key|secret|password|sig)[\w-]*=)[^&\s"'<>]+""")
_VARIABLE = re.compile(r"""\s*["']?\$\{\w+\}["']?\s*""")


def without_logins(text: str) -> str:
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def clean_lines(text: str) -> str:
    """For `key = value` and `key: value` files. Comments go too, since old tokens are kept in them."""
    kept, dropping_below = [], None
    for line in text.splitlines():
        depth = len(line) - len(line.lstrip())
        if line.lstrip().startswith(("#", ";")) or (dropping_below is not None and depth > dropping_below):
            continue
        key, *value = re.split(r"\s*=|:\s|:$|(?<=\S)\s", line, maxsplit=1)
        # npm puts a registry's address before the key.
        secret = value and SECRET_NAME.search(key.rpartition(":")[2]) and not _VARIABLE.fullmatch(value[0])
        dropping_below = depth if secret else None
        if not secret:
            kept.append(without_logins(line))
    return "".join(f"{line}\n" for line in kept)


def clean_toml(text: str) -> str:
    return "".join(f"{pair}\n" for pair in _toml_pairs(tomllib.loads(text)))


def _toml_pairs(table: dict[str, Any]) -> list[str]:
    return [
        f"{_toml(key)} = {_toml(value)}"
        for key, value in table.items()
        if isinstance(value, dict) or not SECRET_NAME.search(key)
    ]


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(_toml_pairs(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return without_logins(json.dumps(value, ensure_ascii=False, default=str))


def clean_xml(text: str) -> str:
    from xml.etree import ElementTree

    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(error) from None
    for element in list(root.iter()):
        element.tag, element.attrib = element.tag.rpartition("}")[2], {}
        element[:] = [child for child in element if not SECRET_NAME.search(child.tag.rpartition("}")[2])]
    return without_logins(ElementTree.tostring(root, encoding="unicode"))


def holds_secret(text: str) -> bool:
    keys = re.findall(r"([\w.-]+)\"?\s*[=:>]", re.sub(r"(?m)^\s*[#;].*", "", text))
    return without_logins(text) != text or any(map(SECRET_NAME.search, keys))


CARGO = ".cargo/config.toml"
# By path in the home folder: the variable that moves the file, and how to clean it.
_FILES: dict[str, tuple[str, Callable[[str], str]]] = {
    ".npmrc": ("NPM_CONFIG_USERCONFIG", clean_lines),
    ".yarnrc": ("", clean_lines),
    ".yarnrc.yml": ("", clean_lines),
    ".config/pnpm/rc": ("", clean_lines),
    ".config/pip/pip.conf": ("PIP_CONFIG_FILE", clean_lines),
    ".pip/pip.conf": ("", clean_lines),
    ".config/uv/uv.toml": ("UV_CONFIG_FILE", clean_toml),
    CARGO: ("", clean_toml),
    ".config/go/env": ("GOENV", clean_lines),
    ".m2/settings.xml": ("", clean_xml),
    ".config/git/ignore": ("", str),
    ".config/git/attributes": ("", str),
}
_MOVED_FOLDERS = {".config": "XDG_CONFIG_HOME", ".cargo": "CARGO_HOME"}
_GIT_FILES = {"core.excludesfile": ".config/git/ignore", "core.attributesfile": ".config/git/attributes"}
# These need a key or a daemon that a job cannot reach, so they would only make git fail.
_GIT_UNUSABLE = re.compile(r".*\.(gpgsign|signingkey|forcesignannotated|fsmonitor)|(gpg|maintenance)\..*")
_MOST_INCLUDES = 32


class SettingsCopy(NamedTuple):
    """One settings file, as a job gets it."""

    source: str
    text: str
    lost_secret: bool


def stamp(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


class ToolSettings:
    """The copies by their path in a job's home, as of one moment."""

    def __init__(self, home: str) -> None:
        self._home = home
        self.copies: dict[str, SettingsCopy] = {}
        self._stamps: dict[str, tuple[int, int] | None] = {}
        for name, (variable, clean) in _FILES.items():
            self._copy(name, self._locate(name, variable), clean)
        if CARGO not in self.copies:
            self._copy(CARGO, self._locate(".cargo/config"), clean_toml)
        self._copy_git(".config/git/config", self._locate(".config/git/config"))
        self._copy_git(".gitconfig", self._locate(".gitconfig", "GIT_CONFIG_GLOBAL"))

    def is_current(self) -> bool:
        return all(stamp(path) == then for path, then in self._stamps.items())

    def certificates(self) -> list[str]:
        """The files of certificate authorities that the settings name."""
        named = r"""(?im)\b(?:cafile|cert|(?:ssl)?cainfo)"?\s*=\s*"?([/~][^"\n]*\.(?:pem|crt|cer))\b"""
        return [path for copy in self.copies.values() for path in re.findall(named, copy.text)]

    def _locate(self, name: str, variable: str = "") -> str:
        top, _, rest = name.partition("/")
        folder = os.environ.get(_MOVED_FOLDERS.get(top, ""))
        return os.environ.get(variable) or (f"{folder}/{rest}" if folder else f"{self._home}/{name}")

    def _exists(self, source: str) -> bool:
        self._stamps[source] = stamp(source)
        return os.path.isfile(source)

    def _copy(self, name: str, source: str, clean: Callable[[str], str]) -> None:
        # A file that cannot be parsed cannot be cleaned, so it stays closed.
        with suppress(OSError, ValueError):
            if self._exists(source):
                text = Path(source).read_text(errors="replace")
                self.copies[name] = SettingsCopy(source, clean(text), clean is not str and holds_secret(text))

    def _copy_git(self, name: str, source: str) -> None:
        if not self._exists(source) or len(self.copies) > len(_FILES) + _MOST_INCLUDES:
            return
        self.copies[name] = SettingsCopy(source, "", False)
        lines, lost_secret = list[str](), False
        for key, value in _git_entries(source):
            section, _, rest = key.partition(".")
            subsection, _, last = rest.rpartition(".")
            path = os.path.join(os.path.dirname(source), os.path.expanduser(value))
            if key in _GIT_FILES:
                self._copy(_GIT_FILES[key], path, str)
                continue
            if section in ("include", "includeif"):
                self._copy_git(included := f".config/git/included-{len(self._stamps)}-{len(lines)}", path)
                value = f"~/{included}"
            elif _GIT_UNUSABLE.fullmatch(key):
                continue
            elif SECRET_NAME.search(f"{section}.{last}"):
                lost_secret = True
                continue
            header = f"{section} {_git_quoted(subsection)}" if subsection else section
            entry = f"[{header}]\n\t{last} = {_git_quoted(value)}\n"
            lines.append(without_logins(entry))
            lost_secret |= lines[-1] != entry
        self.copies[name] = SettingsCopy(source, "".join(lines), lost_secret)


def _git_entries(file: str) -> list[tuple[str, str]]:
    asked = ["git", "config", "--file", file, "--list", "--null"]
    try:
        listed = subprocess.run(asked, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return []
    entries = (entry.partition("\n") for entry in os.fsdecode(listed.stdout).split("\0")[:-1])
    return [(key, value if has_value else "true") for key, has_value, value in entries]


def _git_quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
