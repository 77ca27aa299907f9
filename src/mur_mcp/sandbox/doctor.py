"""What this host enforces, what it does not, and the fix."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mur_mcp.config.capabilities import Capabilities, Network
from mur_mcp.config.units import format_size
from mur_mcp.process import kernel, seccomp
from mur_mcp.sandbox.backends.landlock import OFF_WINDOWS, ON_WINDOWS, WAY_OUT, windows_drive
from mur_mcp.sandbox.cgroups.scopes import Scope
from mur_mcp.sandbox.host import Host
from mur_mcp.sandbox.sandbox import Enforcer

_DELEGATE = (
    "as root: mkdir -p /etc/systemd/system/user@.service.d && "
    "printf '[Service]\\nDelegate=memory pids cpu io\\n' "
    "> /etc/systemd/system/user@.service.d/delegate.conf && systemctl daemon-reload; then log in again"
)
_PROFILE_FILE = "/etc/apparmor.d/mur-mcp"
_SWITCHES = {"kernel/unprivileged_userns_clone": 1, "user/max_user_namespaces": 15000}
_LANDLOCK_COSTS = (
    "jobs cannot write in /tmp, open a terminal (tmux, pexpect), list a folder above a closed one, mount in "
    "a nested namespace or signal an earlier command's processes; they can change the mode of your files; "
    "and there are no host lists, private ports, sealed containment or copies at the project's own path"
)
_USE_LINUX = "run the server on Linux, in a virtual machine if need be, and reach it with `serve --connect`"


class Finding(NamedTuple):
    """One line of `doctor`."""

    topic: str
    enforced: bool
    detail: str
    fix: str | None = None


def _finding(topic: str, enforced: object, yes: str, no: str, fix: str) -> Finding:
    remedy = fix if kernel.LINUX else _USE_LINUX
    return Finding(topic, True, yes) if enforced else Finding(topic, False, no, remedy)


async def diagnose(host: Host, work: Path) -> list[Finding]:
    enforcer = await host.enforcer()
    async with host.throwaway_scope(Capabilities(), work) as scope:
        unbound = f"no bound on memory or a process tree: {'; '.join(enforcer.launcher.problems)}"
        found = (
            list(_cgroup(scope)) if scope else [_finding("cgroup", False, "", unbound, host.no_cgroup_fix)]
        )
    rlimits = "open files, file size and CPU time are hard limits for each process"
    found.append(
        Finding("rlimits", True, rlimits + "; max_processes does not bind root" * (os.getuid() == 0))
    )
    found += [_backend(enforcer), *_confinement(enforcer)]
    paths = () if enforcer.backend.remaps else (work, Path.cwd(), "/mnt/c")
    drives = filter(None, {windows_drive(str(path)) for path in paths})
    return found + [Finding("windows drive", False, f"{at} is {ON_WINDOWS}", OFF_WINDOWS) for at in drives]


def _cgroup(scope: Scope) -> Iterator[Finding]:
    tree = scope.tree
    yield Finding(
        "cgroup", True, f"v{tree.version} ({tree.route}): memory and pids bounds, and whole-tree kill"
    )
    yield Finding("memory ceiling", True, f"{format_size(tree.ceiling)} for all of a server's jobs")
    uncounted = "the kernel has no swap accounting"
    yield _finding("swap", tree.limits_swap, "jobs cannot swap", uncounted, "boot with swapaccount=1")
    cpu = "cgroup_cpu_percent"
    yield _finding("cpu", "cpu" in tree.folders, f"{cpu} applies", f"{cpu} is refused", _DELEGATE)
    direct = " (v1 throttles only direct and synchronous writes)" if tree.version == 1 else ""
    fix = "keep $MUR_HOME and cwd on a disk" if "io" in tree.folders else _DELEGATE
    problem = scope.io_problem or ""
    yield _finding("io", not problem, f"cgroup_io_bytes_per_sec applies{direct}", problem, fix)


def _backend(enforcer: Enforcer) -> Finding:
    name, why = enforcer.backend.name, enforcer.rejected.get("namespaces")
    if name == "namespaces":
        detail = "a job has a read-only host, a writable /tmp, and its own pids, terminals and shared memory"
        return Finding("sandbox", True, f"namespaces, self-check passed: {detail}")
    if name == "seatbelt":
        detail = "there are no private ports or sealed containment"
        return Finding("sandbox", True, f"seatbelt, self-check passed; {detail}")
    if not kernel.LINUX:
        return Finding("sandbox", False, f"none: {'; '.join(enforcer.gaps())}", _USE_LINUX)
    detail = f"landlock, since {enforcer.why_no_namespaces}: {_LANDLOCK_COSTS}"
    return Finding("sandbox", False, detail, _namespaces_fix(why) if why else enforcer.namespaces_remedy)


def _confinement(enforcer: Enforcer) -> Iterator[Finding]:
    backend, gaps = enforcer.backend, "; ".join(enforcer.gaps())
    files = "a job writes only its own folders, and cannot read credentials or signal others"
    fix = "use Linux 6.12 or newer, with landlock in the lsm= boot option"
    yield _finding("files", not gaps, f"{backend.tier()}: {files}", gaps, fix)
    network = "closed unless granted" + ", and a host list goes through our proxy" * backend.proxies
    closable = backend.proxies or seccomp.available()
    yield _finding("network", closable, network, "it cannot be closed", "use x86-64 or arm64")
    socket_gaps = backend.socket_gaps(Network(allow=("*",), unix_sockets="own"))
    sockets = "a job cannot reach the systemd user manager, and still has its own sockets"
    yield _finding(
        "unix sockets",
        WAY_OUT not in socket_gaps and (kernel.LINUX or enforcer.confines()),
        "; with `unix_sockets: own`, ".join([sockets, *socket_gaps]),
        WAY_OUT if kernel.LINUX else "all are within reach",
        "mend `sandbox` above, or set capabilities.network.unix_sockets: false for `shell` in config.yaml",
    )


def apparmor_profile() -> list[str]:
    """AppArmor attaches a profile by the program's real path."""
    program = "".join(
        f"\\{char}" if char in '\\"*?[]{}^' else char for char in os.path.realpath(sys.executable)
    )
    return ["abi <abi/4.0>,", f'profile mur-mcp "{program}" flags=(unconfined) {{', "  userns,", "}"]


def _namespaces_fix(reason: str) -> str:
    if _setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
        return (
            f"as root: printf '%s\\n' {shlex.join(apparmor_profile())} > {_PROFILE_FILE} && "
            f"apparmor_parser -r {_PROFILE_FILE}; then restart the server. Any script run by that Python can "
            "then make user namespaces, which exposes more of the kernel to it than Ubuntu does by default"
        )
    for name, value in _SWITCHES.items():
        if _setting(name) == "0":
            return f"as root: sysctl -w {name.replace('/', '.')}={value}; then restart the server"
    if "overlay" in reason:
        return "keep $MUR_HOME on ext4, XFS or Btrfs (in a container, on a volume), and restart the server"
    if any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))):
        return (
            "start the container with --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined, and $MUR_HOME on a volume. "
            "That weakens the container's own confinement"
        )
    return "use Linux 5.12 or newer, with user namespaces open to ordinary users"


def _setting(name: str) -> str | None:
    with suppress(OSError):
        return kernel.read(f"/proc/sys/{name}").strip()
    return None
