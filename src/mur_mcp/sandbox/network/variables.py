"""What tells a job's tools to use the proxy."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mur_mcp.config import hosts

_HOST = "127.0.0.1"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# The tools' own variables are here because they beat a proxy in the user's settings files.
_NAMES = (
    "http_proxy https_proxy HTTP_PROXY HTTPS_PROXY npm_config_proxy npm_config_https_proxy CARGO_HTTP_PROXY"
)
_PIP_SETTINGS = (
    "$PIP_CONFIG_FILE $XDG_CONFIG_HOME/pip/pip.conf ~/.config/pip/pip.conf ~/.pip/pip.conf "
    "/etc/pip.conf /etc/xdg/pip/pip.conf"
)


def proxy_variables(port: int, allow: Sequence[str]) -> dict[str, str]:
    url = f"http://{_HOST}:{port}"
    return (
        dict.fromkeys(_NAMES.split(), url)
        | dict.fromkeys(("no_proxy", "NO_PROXY", "npm_config_noproxy"), ",".join(_own_loopback(allow)))
        | {"GIT_CONFIG_PARAMETERS": f"'http.proxy={url}'", "NODE_USE_ENV_PROXY": "1"}
        | ({"PIP_PROXY": url} if _pip_names_a_proxy() else {})
    )


def without_proxy(variables: Mapping[str, str]) -> dict[str, str]:
    """Adds the gateways' address to those that are reached directly."""
    exempt = variables.get("no_proxy") or variables.get("NO_PROXY")
    exempt = exempt if exempt == "*" else ",".join(filter(None, (exempt, _HOST)))
    return {**variables, "no_proxy": exempt, "NO_PROXY": exempt}


def java_properties(port: int, allow: Sequence[str]) -> dict[str, str]:
    """Java reads no proxy variable."""
    found = {"aether.connector.http.useSystemProperties": "true"}  # Maven 3.9 and later
    for scheme in ("http", "https"):
        found |= {f"{scheme}.proxyHost": _HOST, f"{scheme}.proxyPort": str(port)}
    # Java adds every loopback name to any list but an empty one.
    return found | ({} if _own_loopback(allow) == _LOOPBACK else {"http.nonProxyHosts": ""})


def _pip_names_a_proxy() -> bool:
    """Its variable is set only then, since with it pip ignores no_proxy, and loses the job's own loopback."""
    for name in _PIP_SETTINGS.split():
        with suppress(OSError):
            if re.search(
                rb"(?m)^proxy\s*[=:]", Path(os.path.expanduser(os.path.expandvars(name))).read_bytes()
            ):
                return True
    return False


def _own_loopback(allow: Sequence[str]) -> tuple[str, ...]:
    """These mean the job's own loopback, unless the list names one: then it means the host's."""
    listed = {hosts.pattern(entry).host for entry in allow}
    return tuple(name for name in _LOOPBACK if name not in listed)
