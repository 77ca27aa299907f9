"""Runs a command as an ordinary user, from root: `as_user.py COMMAND...`. Anyone else runs it as they are.

The user exists only in a private mount namespace. There, the folders that hold this Python, the checkout and
the programs of PATH are within reach, even if they lie in root's home. Nothing on the host changes.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mur_mcp.process.helper import mount_calls

UID = 61234


def reach(paths):
    """Covers each folder that the user could not pass through, keeping the entries that are needed."""
    needed = {}
    for path in (Path(path).resolve() for path in paths if os.path.exists(path)):
        for above, entry in zip(path.parents[::-1], (*path.parents[-2::-1], path), strict=True):
            if not above.stat().st_mode & 0o001:
                needed.setdefault(above, set()).add(entry)
                break
    for above, entries in needed.items():
        cover(above, {entry: entry for entry in entries})


def cover(folder, sources):
    """Puts an open folder in its place, with each source at its path."""
    trees = {path: mount_calls.clone(str(source)) for path, source in sources.items()}
    mount_calls.attach(mount_calls.new_folder(0o755, ()), str(folder))
    for path, tree in trees.items():
        mount_calls.attach(tree, str(path), mount_calls.CREATE)


def main(command):
    if os.getuid():
        return subprocess.call(command)
    mount_calls.checked(mount_calls.libc.unshare(0x20000), "unshare")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    rustup = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))
    reach([sys.prefix, sys.base_prefix, __file__, rustup, *os.get_exec_path()])
    with tempfile.TemporaryDirectory(prefix="u") as scratch:
        # The home lies outside /tmp, as a real user's does.
        home, tmp = "/home/tester", f"{scratch}/t"
        for folder in (f"{scratch}/home", tmp):
            os.mkdir(folder, 0o700)
            os.chown(folder, UID, UID)
        homes = {path: path for path in Path("/home").iterdir() if path.is_dir()}
        cover("/home", homes | {Path(home): f"{scratch}/home"})
        for name, line in (
            ("passwd", f"tester:x:{UID}:{UID}::{home}:/bin/bash"),
            ("group", f"tester:x:{UID}:"),
        ):
            Path(scratch, name).write_text(f"{Path('/etc', name).read_text()}{line}\n")
            mount_calls.attach(mount_calls.clone(f"{scratch}/{name}"), f"/etc/{name}")
        if os.path.isdir(includes := "/etc/ssh/ssh_config.d"):
            setting = ("mur-test.conf", b"Host included.invalid\n  Port 2202\n")
            mount_calls.attach(mount_calls.new_folder(0o755, (setting,)), includes)
        os.chown(scratch, UID, UID)
        env = os.environ | {
            "HOME": home,
            "TMPDIR": tmp,
            "USER": "tester",
            "LOGNAME": "tester",
            "RUSTUP_HOME": rustup,
        }
        return subprocess.call(command, env=env, user=UID, group=UID, extra_groups=[])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
