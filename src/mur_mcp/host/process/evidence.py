"""Naming the limit that a process met, only where the kernel says that it did."""

import re
import signal
from dataclasses import dataclass

from mur_mcp.config.capabilities import Capabilities, Resources
from mur_mcp.config.units import format_size
from mur_mcp.host.cgroups.scopes import Counts, Scope

_FILE_DENIAL = re.compile(r"Permission denied|EACCES|Operation not permitted|AccessDenied")
_NETWORK_DENIAL = re.compile(r"name resolution|resolve host|EAI_AGAIN|[Ss]ocket|connect|Name or service")


@dataclass(frozen=True)
class Exit:
    # 128 + the signal, for a process that one killed.
    code: int
    resource_limit: str | None = None
    limit_line: str | None = None


def _named(code: int, field: str, happened: str, remedy: str) -> Exit:
    line = f"resource_limit: {field} — {happened}. {remedy}, or raise capabilities.resources.{field}."
    return Exit(code, field, line)


def by_signal(code: int, number: int, resources: Resources) -> Exit | None:
    if number == signal.SIGXFSZ:
        size = format_size(resources.max_file_size_bytes)
        return _named(code, "max_file_size_bytes", f"a file grew past {size}", "Write smaller files")
    if number == signal.SIGXCPU and resources.cpu_seconds:
        return _named(
            code, "cpu_seconds", f"a process used its {resources.cpu_seconds}s of CPU time", "Do less work"
        )
    return None


def by_counters(code: int, scope: Scope, before: Counts, after: Counts) -> Exit | None:
    resources = scope.resources
    if after.oom_kills > before.oom_kills:
        if scope.tree.reached_own_memory_limit(scope):
            happened = (
                "the kernel killed a process when the job reached "
                f"{format_size(resources.cgroup_memory_bytes)}"
            )
            return _named(code, "cgroup_memory_bytes", happened, "Use less memory")
        line = (
            "The kernel killed a process for lack of memory, below this job's own limit. All jobs share "
            f"{format_size(scope.tree.ceiling)}: run fewer at once, or raise host.memory_ceiling_bytes."
        )
        return Exit(code, None, line)
    if after.refused_forks > before.refused_forks:
        happened = f"the kernel refused a process or thread beyond {resources.cgroup_pids_max}"
        return _named(code, "cgroup_pids_max", happened, "Start fewer at once")
    return None


def denial_hint(output: str, grants: Capabilities) -> str | None:
    """The kernel does not tell us of a denial, so this is a hint drawn from the job's words."""
    hints = []
    if _FILE_DENIAL.search(output):
        hints.append(
            "a job writes only in its work folder, $HOME and $TMPDIR, and cannot read credentials; "
            "capabilities.filesystem.write or capabilities.filesystem.read grants a path"
        )
    if _NETWORK_DENIAL.search(output):
        if not grants.network.open:
            hints.append('its network is closed; capabilities.network.allow: ["*"] opens it')
        if hints and grants.network.unix_sockets is not True:
            hints.append("capabilities.network.unix_sockets: true lets it reach the host's Unix sockets")
    return f"hint: if the sandbox denied this: {'; '.join(hints)}." if hints else None
