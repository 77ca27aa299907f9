"""Runs mur-mcp as on a host that lacks something: `lesser_host.py no-cgroup|not-linux ARGUMENTS`."""

import os
import select
import sys

from mur_mcp.cli.entry import main
from mur_mcp.host import kernel, mounts

if sys.argv.pop(1) == "no-cgroup":
    table = mounts.mounts
    mounts.mounts = lambda: [mount for mount in table() if not mount.type.startswith("cgroup")]
else:
    kernel.LINUX = False
    kernel.read = kernel.write = mounts.mounts = None
    for name in ("O_PATH", "pipe2", "pidfd_open", "memfd_create", "eventfd", "sched_getaffinity", "splice"):
        vars(os).pop(name, None)
    vars(select).pop("epoll", None)
    sys.modules["selectors"].DefaultSelector = sys.modules["selectors"].PollSelector
main()
