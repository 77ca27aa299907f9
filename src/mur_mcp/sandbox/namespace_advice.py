"""Why a machine refuses namespaces, and the exact fix."""

import os
import shlex
import sys
from contextlib import suppress

from mur_mcp.process import kernel

_PROFILE_FILE = "/etc/apparmor.d/mur-mcp"
_SWITCHES = {"kernel/unprivileged_userns_clone": 1, "user/max_user_namespaces": 15000}

LANDLOCK_COSTS = (
    "jobs cannot write in /tmp, open a terminal (tmux, pexpect), list a folder above a closed one, mount in "
    "a nested namespace or signal an earlier command's processes; they can change the mode of your files; "
    "and there are no host lists, private ports, sealed containment or copies at the project's own path"
)


def apparmor_profile() -> list[str]:
    """AppArmor attaches a profile by the program's real path."""
    program = "".join(
        f"\\{char}" if char in '\\"*?[]{}^' else char for char in os.path.realpath(sys.executable)
    )
    return ["abi <abi/4.0>,", f'profile mur-mcp "{program}" flags=(unconfined) {{', "  userns,", "}"]


def fix_for(reason: str) -> str:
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
