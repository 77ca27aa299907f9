"""Taking tokens and passwords out of a tool's settings, and keeping the rest."""

import json
import re
import tomllib
from typing import Any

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
