"""What tells a job's tools to use the proxy."""

from collections.abc import Sequence

from mur_mcp.config import hosts

_HOST = "127.0.0.1"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# The tools' own variables are here because they beat a proxy in the user's settings files.
_NAMES = (
    "http_proxy https_proxy HTTP_PROXY HTTPS_PROXY npm_config_proxy npm_config_https_proxy "
    "PIP_PROXY CARGO_HTTP_PROXY"
)


def proxy_variables(port: int, allow: Sequence[str]) -> dict[str, str]:
    url = f"http://{_HOST}:{port}"
    return (
        dict.fromkeys(_NAMES.split(), url)
        | dict.fromkeys(("no_proxy", "NO_PROXY", "npm_config_noproxy"), ",".join(_own_loopback(allow)))
        | {"GIT_CONFIG_PARAMETERS": f"'http.proxy={url}'", "NODE_USE_ENV_PROXY": "1"}
    )


def java_properties(port: int, allow: Sequence[str]) -> dict[str, str]:
    """Java reads no proxy variable."""
    found = {"aether.connector.http.useSystemProperties": "true"}  # Maven 3.9 and later
    for scheme in ("http", "https"):
        found |= {f"{scheme}.proxyHost": _HOST, f"{scheme}.proxyPort": str(port)}
    # Java adds every loopback name to any list but an empty one.
    return found | ({} if _own_loopback(allow) == _LOOPBACK else {"http.nonProxyHosts": ""})


def _own_loopback(allow: Sequence[str]) -> tuple[str, ...]:
    """These mean the job's own loopback, unless the list names one: then it means the host's."""
    listed = {hosts.pattern(entry).host for entry in allow}
    return tuple(name for name in _LOOPBACK if name not in listed)
