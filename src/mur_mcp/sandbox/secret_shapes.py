"""What a secret looks like, by its name or by its value."""

import re
from functools import cache
from typing import Any

SECRET_NAME = re.compile(
    r"(^|[^a-z])(key(file)?|auth|pass|pat|pw|creds|credentials?|cookie(file)?|salt|webhook)([^a-z]|$)|_pwd$"
    r"|(?<!by)pass$|(api|access|private|ssl|license)_?key|token(?!s|iz)|secret|passw(or)?d|passphrase"
    r"|authident|authorization|(extra|http)headers?",
    re.IGNORECASE,
)
# `ssh://git@host` names an account. Before any other host, even a lone word can be a token.
_LOGIN = re.compile(r"""(?<=://)(?<!ssh://)[^/\s"'<>]+@|(?<![^\s="'])[\w.%-]+:[^/\s"'<>]+@(?=[\w.(-]+:\d)""")
# A database's account with no password.
_ACCOUNT = re.compile(r"\b(postgres(ql)?|mysql|mariadb|mongodb)(\+\w+)?://[a-z_]+@")
_QUERY = re.compile(r"""(?i)([?&][\w-]*(?:token|key|secret|password|sig)[\w-]*=)[^&\s"'<>]+""")
# A setting within a value, such as -Dhttps.proxyPassword=… or --token …, but not -DUSE_TOKEN=1 or token=$X.
_SETTING = re.compile(
    r"""(?:(?:token|secret|passw(?:or)?d|passphrase|pwd|[_.-]pass|(?:api|access|private)[_-]?key)\\?["']?\s*[=:]
        | (?:^|\s)--[\w-]*(?:token|secret|password|api-key)\s | \bbearer\s | authorization:\s*\w+\s
        | (?:auth|key|credentials?)=(?=[^\s/]{12}) | \s(?:-u|--user)\s[\w.@-]+:)
        \s*\\?["']?(?!(?:on|off|true|false|yes|no|\d{1,3})\b)[^\s"'$\\]""",
    re.IGNORECASE | re.VERBOSE,
)
_URL_PATH = re.compile(r"://[^/\s]*(/[^\s\"',<>?]*)")
_MARKED_SEGMENT = re.compile(r"(?i)/t/[\w-]{8}|token(?!iz)|secret|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The names of files often hold hashes.
_FILE_PATH = re.compile(r"(?<![\w/:+])(-[A-Za-z]|file://)?(~|\.{0,2})/[\w.-]+/[^\s,;]*")
_LONG_WORD = re.compile(r"[A-Za-z0-9]{16}|[A-Za-z0-9_+/-]{32}")
# Bits for each character, above which a word of that kind is taken for random.
_RANDOM = {r"[0-9a-fA-F]{16,}": 3.0, r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16,}": 3.5, r"[\w+/-]{24,}": 4.5}


def without_logins(text: str) -> str:
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def holds_secret(value: str) -> bool:
    value = _ACCOUNT.sub("", value)
    if without_logins(value) != value or _SETTING.search(value):
        return True
    if any(map(_MARKED_SEGMENT.search, _URL_PATH.findall(value))):
        return True
    words = _FILE_PATH.sub(" ", value)
    # The library is slow to load, and every token that it knows has a long word.
    if not _LONG_WORD.search(words):
        return False
    detectors, entropy = _rules()
    return any(any(detector.analyze_string(words)) for detector in detectors) or any(
        entropy(word) > bits for shape, bits in _RANDOM.items() for word in re.findall(shape, words)
    )


@cache
def _rules() -> tuple[list[Any], Any]:
    """The token formats that detect-secrets knows, and its measure of randomness. Both work offline."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    from detect_secrets.plugins.base import RegexBasedDetector
    from detect_secrets.plugins.high_entropy_strings import Base64HighEntropyString

    kinds: list[Any] = list(get_mapping_from_secret_type_to_class().values())
    formats = [kind() for kind in kinds if issubclass(kind, RegexBasedDetector) and "IP" not in kind.__name__]
    return formats, Base64HighEntropyString().calculate_shannon_entropy
