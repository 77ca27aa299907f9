"""Naming the grant that a failed command may have lacked.

The kernel does not tell us of a denial, so these are drawn from the job's own words.
"""

import re
from collections.abc import Sequence

from mur_mcp.config.capabilities import Network
from mur_mcp.config.hosts import grant_line
from mur_mcp.sandbox.backend import Backend

_FILE = re.compile(
    r"Permission denied|EACCES|Operation not permitted|AccessDenied|Read-only file system|EROFS"
)
_HIDDEN = re.compile(r"/\.[\w.-]+\S*: No such file|No such file[^\n]*/\.\w|ENOENT[^\n]*/\.\w")
_NETWORK = re.compile(
    r"name resolution|resolve host|EAI_AGAIN|[Ss]ocket|[Cc]onnect|Name or service|Network is unreachable"
)
_TERMINAL = re.compile(r"\bpty\b|openpty|/dev/pt|fork failed|pseudo-?terminal", re.IGNORECASE)
_LOGIN = re.compile(
    r"\bE?40[137]\b|ENEEDAUTH|[Uu]nauthori[sz]ed|[Aa]uthentication (failed|required)|could not read Username"
    r"|No matching distribution|no token found"
)
_TOOLS = re.compile(r"\b(npm|yarn|pip|uv|cargo|go|maven|git|proxy)\b", re.IGNORECASE)
_SSH = re.compile(r"Permission denied \(publickey|Host key verification failed")
_NO_TASK = re.compile(
    r"(fork|pthread_create|spawn)\b[^\n]*(Resource temporarily unavailable|EAGAIN)|can't start new thread"
    r"|unable to create (new )?native thread|failed to create new OS thread"
)


def process_limit_hint(output: str, most: int) -> str | None:
    """For a job with no cgroup, where nothing counts the forks that were refused."""
    if not _NO_TASK.search(output):
        return None
    return (
        f"hint: with no cgroup, a job may add {most} processes and threads to those of your account; "
        "capabilities.resources.max_processes raises that."
    )


def denial_hint(
    output: str,
    network: Network,
    backend: Backend,
    files: Sequence[str],
    variables: Sequence[str],
    denied_hosts: Sequence[str],
) -> str | None:
    """`files` and `variables` are the settings from which a secret was taken."""
    denied, offline = bool(_FILE.search(output)), bool(_NETWORK.search(output))
    closed = not (network.open or (network.allow and backend.proxies))
    login = bool(_LOGIN.search(output)) and not denied_hosts
    files, variables = _of_tools_in(output, files), _of_tools_in(output, variables)
    hints = {
        "a job writes only in its work folder, $HOME and $TMPDIR, and cannot read credentials; "
        "capabilities.filesystem.write or capabilities.filesystem.read grants a path": denied,
        "dot-names in the home folder are hidden; capabilities.filesystem.read grants one": not denied
        and bool(_HIDDEN.search(output)),
        "ssh's keys are closed; capabilities.filesystem.read grants a key and ~/.ssh/known_hosts": bool(
            _SSH.search(output)
        ),
        "it cannot open a terminal without namespaces; capabilities.filesystem.write: [/dev/ptmx, /dev/pts] "
        "grants that, and with it your other terminals": backend.name == "landlock"
        and bool(_TERMINAL.search(output)),
        "without namespaces it cannot write in /tmp, list a folder above a closed one, or mount; "
        "`mur-mcp doctor` gives the fix": denied and backend.name == "landlock",
        "its own sandbox needs capabilities.filesystem.write: [/proc]": "No usable sandbox" in output
        and backend.name == "landlock",
        f"the proxy refused hosts; {grant_line(denied_hosts)} grants them": bool(denied_hosts),
        "only its proxy leads out, so a program must honour $HTTPS_PROXY; "
        'capabilities.network.allow: ["*"] opens the network': offline
        and not (closed or network.open or denied_hosts),
        'its network is closed; capabilities.network.allow: ["*"] opens it': offline and closed,
        "capabilities.network.unix_sockets: true lets it reach the host's Unix sockets": offline
        and (denied or closed or "sock" in output)
        and network.unix_sockets is not True,
        f"logins were removed from its settings; capabilities.filesystem.read: [{', '.join(files)}] "
        "grants them": login and bool(files),
        f"logins were removed from its variables; capabilities.env.allow: [{', '.join(variables)}] "
        "grants them": login and bool(variables),
    }
    found = [hint for hint, applies in hints.items() if applies]
    return f"hint: if the sandbox denied this: {'; '.join(found)}." if found else None


def _of_tools_in(output: str, settings: Sequence[str]) -> Sequence[str]:
    """Those of the tools that the output names, or else the first few."""
    tools = {tool.lower() for tool in _TOOLS.findall(output)}
    return [name for name in settings if any(tool in name.lower() for tool in tools)] or settings[:4]
