"""What this host enforces, what it does not, and the fix."""

import os
from pathlib import Path
from typing import NamedTuple

from mur_mcp.config.capabilities import Capabilities, Network
from mur_mcp.config.units import format_size
from mur_mcp.process import kernel, seccomp
from mur_mcp.sandbox.backends.landlock import OFF_WINDOWS, ON_WINDOWS, WAY_OUT, windows_drive
from mur_mcp.sandbox.cgroups.scopes import Scope
from mur_mcp.sandbox.choice import Enforcer
from mur_mcp.sandbox.host import NO_CGROUP_FIX, Host
from mur_mcp.sandbox.namespace_advice import LANDLOCK_COSTS, fix_for

_DELEGATE = (
    "as root: mkdir -p /etc/systemd/system/user@.service.d && "
    "printf '[Service]\\nDelegate=memory pids cpu io\\n' "
    "> /etc/systemd/system/user@.service.d/delegate.conf && systemctl daemon-reload; then log in again"
)
_USE_LINUX = "run the server on Linux, in a virtual machine if need be, and reach it with `serve --connect`"


class Finding(NamedTuple):
    """One line of `doctor`."""

    topic: str
    enforced: bool
    detail: str
    fix: str | None = None


def _finding(topic: str, enforced: bool, yes: str, no: str, fix: str) -> Finding:
    return (
        Finding(topic, True, yes)
        if enforced
        else Finding(topic, False, no, fix if kernel.LINUX else _USE_LINUX)
    )


async def diagnose(host: Host, work: Path) -> list[Finding]:
    rlimits = "open files, file size and CPU time are hard limits for each process"
    if os.getuid() == 0:
        rlimits += "; max_processes does not bind root"
    enforcer = await host.enforcer()
    async with host.throwaway_scope(Capabilities(), work) as scope:
        if scope:
            cgroups = _cgroup_findings(scope)
        else:
            why = "; ".join(enforcer.launcher.problems)
            cgroups = [
                _finding("cgroup", False, "", f"no bound on memory or a process tree: {why}", NO_CGROUP_FIX)
            ]
    return [
        *cgroups,
        Finding("rlimits", True, rlimits),
        _backend_finding(enforcer),
        *_confinement_findings(enforcer),
        *_drive_findings(enforcer, work),
    ]


def _cgroup_findings(scope: Scope) -> list[Finding]:
    tree = scope.tree
    direct = " (v1 throttles only direct and synchronous writes)" if tree.version == 1 else ""
    io_fix = "keep $MUR_HOME and cwd on a disk" if "io" in tree.folders else _DELEGATE
    return [
        Finding(
            "cgroup", True, f"v{tree.version} ({tree.route}): memory and pids bounds, and whole-tree kill"
        ),
        Finding("memory ceiling", True, f"{format_size(tree.ceiling)} for all of a server's jobs"),
        _finding(
            "swap",
            tree.limits_swap,
            "jobs cannot swap",
            "the kernel has no swap accounting",
            "boot with swapaccount=1",
        ),
        _finding(
            "cpu",
            "cpu" in tree.folders,
            "cgroup_cpu_percent applies",
            "cgroup_cpu_percent is refused",
            _DELEGATE,
        ),
        _finding(
            "io",
            not scope.io_problem,
            f"cgroup_io_bytes_per_sec applies{direct}",
            scope.io_problem or "",
            io_fix,
        ),
    ]


def _backend_finding(enforcer: Enforcer) -> Finding:
    name, why = enforcer.backend.name, enforcer.rejected.get("namespaces")
    if name == "namespaces":
        detail = "a job has a read-only host, a writable /tmp, and its own pids, terminals and shared memory"
        return Finding("sandbox", True, f"namespaces, self-check passed: {detail}")
    if name == "seatbelt":
        return Finding(
            "sandbox", True, "seatbelt, self-check passed; there are no private ports or sealed containment"
        )
    if not kernel.LINUX:
        return Finding("sandbox", False, f"none: {'; '.join(enforcer.gaps())}", _USE_LINUX)
    detail = f"landlock, since {enforcer.why_no_namespaces}: {LANDLOCK_COSTS}"
    return Finding("sandbox", False, detail, fix_for(why) if why else enforcer.namespaces_remedy)


def _confinement_findings(enforcer: Enforcer) -> list[Finding]:
    backend, gaps = enforcer.backend, "; ".join(enforcer.gaps())
    files = (
        f"{backend.tier()}: a job writes only its own folders, and cannot read credentials or signal others"
    )
    network = "closed unless granted" + (
        ", and a host list goes through our proxy" if backend.proxies else ""
    )
    socket_gaps = backend.socket_gaps(Network(allow=("*",), unix_sockets="own"))
    sockets = "a job cannot reach the systemd user manager, and still has its own sockets"
    sockets_fix = (
        "mend `sandbox` above, or set capabilities.network.unix_sockets: "
        "false (in `shell`, through config.yaml)"
    )
    return [
        _finding(
            "files", not gaps, files, gaps, "use Linux 6.12 or newer, with landlock in the lsm= boot option"
        ),
        _finding(
            "network",
            backend.proxies or seccomp.available(),
            network,
            "it cannot be closed",
            "use x86-64 or arm64",
        ),
        _finding(
            "unix sockets",
            WAY_OUT not in socket_gaps and (kernel.LINUX or enforcer.confines()),
            "; with `unix_sockets: own`, ".join([sockets, *socket_gaps]),
            WAY_OUT if kernel.LINUX else "all are within reach",
            sockets_fix,
        ),
    ]


def _drive_findings(enforcer: Enforcer, work: Path) -> list[Finding]:
    drives = (
        () if enforcer.backend.remaps else {windows_drive(str(path)) for path in (work, Path.cwd(), "/mnt/c")}
    )
    return [
        Finding("windows drive", False, f"{drive} is {ON_WINDOWS}", OFF_WINDOWS) for drive in drives if drive
    ]
