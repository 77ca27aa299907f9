"""The user's settings for package managers, git and login shells, as copies without their secrets."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mur_mcp.sandbox.secret_shapes import SECRET_NAME, holds_secret, without_logins

_VARIABLE = re.compile(r"""\s*["']?\$\{\w+\}["']?\s*""")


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
        if not (secret or holds_secret(without_logins(line))):
            kept.append(without_logins(line))
    return "".join(f"{line}\n" for line in kept)


def clean_toml(text: str, only: tuple[str, ...] = ()) -> str:
    tables = {name: table for name, table in tomllib.loads(text).items() if name in only or not only}
    return "".join(f"{pair}\n" for pair in _toml_pairs(tables))


def _toml_pairs(table: dict[str, Any]) -> list[str]:
    return [
        f"{_toml(key)} = {_toml(value)}"
        for key, value in table.items()
        if isinstance(value, dict) or not (SECRET_NAME.search(key) or _is_secret(value))
    ]


def _is_secret(value: object) -> bool:
    """Even without its login. A list of words, such as a command, counts as one value."""
    words = value if isinstance(value, list) else [value]
    return holds_secret(without_logins(" ".join(word for word in words if isinstance(word, str))))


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
        element[:] = [
            child
            for child in element
            if not (SECRET_NAME.search(child.tag.rpartition("}")[2]) or _is_secret(child.text))
        ]
    return without_logins(ElementTree.tostring(root, encoding="unicode"))


def _had_secret(text: str) -> bool:
    keys = re.findall(r"([\w.-]+)\"?\s*[=:>]", re.sub(r"(?m)^\s*[#;].*", "", text))
    return holds_secret(text) or any(map(SECRET_NAME.search, keys))


CARGO, NPM_GLOBALS, JAVA_STAND_IN = ".cargo/config.toml", ".config/npm/globals", ".config/mur/bin"
# Version managers and downloaded browsers: the variable that moves each, and its place in the home folder.
TOOLCHAIN_HOMES = {
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "NVM_DIR": ".nvm",
    "VOLTA_HOME": ".volta",
    "RUSTUP_HOME": ".rustup",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
    "SDKMAN_DIR": ".sdkman",
    "PLAYWRIGHT_BROWSERS_PATH": ".cache/ms-playwright",
    "PUPPETEER_CACHE_DIR": ".cache/puppeteer",
    "CYPRESS_CACHE_FOLDER": ".cache/Cypress",
}
_MISE_TABLES = ("tools", "settings", "alias", "tool_alias", "plugins")
# By path in the home folder: the variable that moves the file, and how to clean it.
_FILES: dict[str, tuple[str, Callable[[str], str]]] = {
    # The user's folder for `npm -g` is read-only.
    ".npmrc": ("NPM_CONFIG_USERCONFIG", lambda text: re.sub(r"(?m)^prefix\s*=.*\n", "", clean_lines(text))),
    ".yarnrc": ("", clean_lines),
    ".yarnrc.yml": ("", clean_lines),
    ".config/pnpm/rc": ("", clean_lines),
    ".config/pip/pip.conf": ("PIP_CONFIG_FILE", clean_lines),
    ".pip/pip.conf": ("", clean_lines),
    ".config/uv/uv.toml": ("UV_CONFIG_FILE", clean_toml),
    CARGO: ("", clean_toml),
    ".config/mise/config.toml": ("MISE_GLOBAL_CONFIG_FILE", partial(clean_toml, only=_MISE_TABLES)),
    ".condarc": ("CONDARC", clean_lines),
    ".config/go/env": ("GOENV", clean_lines),
    ".m2/settings.xml": ("", clean_xml),
    ".config/git/ignore": ("", str),
    ".config/git/attributes": ("", str),
}
_MOVED_FOLDERS = {".config": "XDG_CONFIG_HOME", ".cargo": "CARGO_HOME"}
_GIT_FILES = {"core.excludesfile": ".config/git/ignore", "core.attributesfile": ".config/git/attributes"}
_GIT_PATHS = ("core.hookspath", "init.templatedir", "commit.template")
# These need a key, a daemon or a window that a job cannot reach, so they would only make git fail.
_GIT_UNUSABLE = re.compile(
    r".*\.(gpgsign|signingkey|forcesignannotated|fsmonitor|editor)|(gpg|maintenance)\..*"
)
_PROFILES = (".zshenv", ".zprofile", ".zshrc", ".profile", ".bash_profile", ".bash_login", ".bashrc")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([A-Z_]+)=["']?([^\s"';`]+)""")
# The scripts that define a version manager's shell functions.
_SHELL_SET_UP = re.compile(
    r"""[^\s"';]*/(?:nvm\.sh|asdf\.sh|sdkman-init\.sh|profile\.d/conda\.sh|\.cargo/env)\b"""
)
_SHIMS = {"pyenv init": "$PYENV_ROOT", "rbenv init": "$RBENV_ROOT", "mise activate": "$MISE_DATA_DIR"}
_JAVA = f"""#!/bin/sh
set -f
exec "$(PATH=${{PATH##*/{JAVA_STAND_IN}:}} command -v java)" $MUR_JAVA_OPTIONS "$@"
"""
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
        self._programs: list[str] = []
        for name, (variable, clean) in _FILES.items():
            self._copy(name, self._locate(name, variable), clean)
        if CARGO not in self.copies:
            self._copy(CARGO, self._locate(".cargo/config"), clean_toml)
        self._copy_git(".config/git/config", self._locate(".config/git/config"))
        self._copy_git(".gitconfig", self._locate(".gitconfig", "GIT_CONFIG_GLOBAL"))
        self._write_profile()
        # nvm refuses a prefix in the environment and in ~/.npmrc, so it stands in npm's global file.
        node = os.path.realpath(shutil.which("node") or "/usr/bin/node")
        self._copy(
            NPM_GLOBALS, f"{node.removesuffix('/bin/node').removesuffix('/usr')}/etc/npmrc", clean_lines
        )
        shared = self.copies[NPM_GLOBALS].text if NPM_GLOBALS in self.copies else ""
        self._write(NPM_GLOBALS, shared + "prefix=${HOME}/.local\n")
        if shutil.which("java") or "JAVA_HOME" in os.environ:
            self._write(f"{JAVA_STAND_IN}/java", _JAVA)

    def programs(self) -> list[str]:
        """What the copies lead a job to run or read: git's hooks and templates, and the profile's tools."""
        return list(dict.fromkeys(self._programs))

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
                self.copies[name] = SettingsCopy(source, clean(text), clean is not str and _had_secret(text))

    def _write(self, name: str, text: str) -> None:
        """A file of our own making, which stands for none of the user's."""
        self.copies[name] = SettingsCopy(os.devnull, text, False)

    def _write_profile(self) -> None:
        """A profile can hold anything, so only the folders and scripts that it names are taken from it."""
        values = {name: f"{self._home}/{path}" for name, path in TOOLCHAIN_HOMES.items()}
        values |= {**os.environ, "HOME": self._home, "PATH": ""}

        def expanded(word: str) -> str:
            word = re.sub(r"(^|(?<=:))~", "$HOME", word)
            word = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda name: values.get(name[1]) or name[2], word)
            return re.sub(r"\$\{?(\w+)\}?", lambda name: values.get(name[1], ""), word)

        scripts: list[str] = []
        for name in _PROFILES:
            self._exists(source := f"{self._home}/{name}")
            with suppress(OSError):
                for line in Path(source).read_text(errors="replace").splitlines():
                    line = line.partition("#")[0]
                    values |= {name: expanded(value) for name, value in _ASSIGNMENT.findall(line)}
                    scripts += map(expanded, _SHELL_SET_UP.findall(line))
                    for root in (root for words, root in _SHIMS.items() if words in line):
                        values["PATH"] = expanded(f"{root}/shims:$PATH")
        known = (*os.get_exec_path(), self._home)
        added = [
            folder
            for folder in dict.fromkeys(values["PATH"].split(":"))
            if os.path.isabs(folder) and os.path.isdir(folder) and folder not in known
        ]
        scripts = [script for script in dict.fromkeys(scripts) if os.path.isfile(script)]
        self._programs += added + scripts
        # Debian's /etc/profile has just reset PATH.
        lines = [f'export PATH={"".join(f"{shlex.quote(folder)}:" for folder in added)}"$MUR_PATH:$PATH"']
        lines += [f'[ -z "$BASH_VERSION$ZSH_VERSION" ] || . {shlex.quote(script)}' for script in scripts]
        for name in (".profile", ".zprofile"):
            self._write(name, "".join(f"{line}\n" for line in lines))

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
            elif key in _GIT_PATHS and value.startswith(("/", "~")):
                value = os.path.realpath(path)
                self._exists(value)
                # A hook is often a link to its script.
                links = filter(os.path.islink, map(str, Path(value).glob("*")))
                self._programs += [] if value == self._home else [value, *links]
            elif _GIT_UNUSABLE.fullmatch(key):
                continue
            elif SECRET_NAME.search(f"{section}.{last}") or _is_secret([subsection, value]):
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
