"""Naming the limit that a process met, only where the kernel says that it did."""

import signal

from mur_mcp.config.capabilities import Resources
from mur_mcp.config.units import format_size
from mur_mcp.process.process import Exit
from mur_mcp.sandbox.cgroups.scopes import Counts, Scope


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


def by_watching(code: int, field: str, resources: Resources) -> Exit:
    """Where there is no cgroup, the evidence is our own measurement."""
    if field == "cgroup_pids_max":
        happened = f"the job was killed when it had more than {resources.cgroup_pids_max} processes"
        return _named(code, field, happened, "Start fewer at once")
    happened = f"the job was killed when it held more than {format_size(resources.cgroup_memory_bytes)}"
    return _named(code, field, happened, "Use less memory")
