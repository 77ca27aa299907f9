"""The file tree that a job has under namespaces: the part that a run's jobs share, and each job's own."""

import glob
import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mur_mcp.process.helper.mount_calls import CREATE, NO_DEVICES, OPTIONAL, READ_ONLY, ROOT_ALIAS, Entry
from mur_mcp.sandbox import mount_plan, mounts
from mur_mcp.sandbox.access import CHANGE, NONE, READ, READ_FILES, Rules, access_at, inside, parent_of
from mur_mcp.sandbox.defaults import sealed_links
from mur_mcp.sandbox.mount_plan import CLOSED, OPEN, Mount, entries_of, folder, links_in
from mur_mcp.sandbox.own_folders import USER_INSTALLS
from mur_mcp.sandbox.policy import SERVICE_MANAGERS, Policy, SharedRules

TMPDIR = "/run/tmp"
TMP_FOLDERS = ("/tmp", "/var/tmp")
_DEV: tuple[Entry, ...] = (
    *(("pts", OPEN), ("shm", OPEN), ("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd")),
    *((name, f"/proc/self/fd/{number}") for number, name in enumerate(("stdin", "stdout", "stderr"))),
)
# /run is where services listen, so it is hidden but for these.
_SHOWN_IN_RUN = ("media", "mount", "host", "udev", "wrappers", "nvidia*", "opengl-driver*")
# ssh refuses to include a file of an unknown owner, as root is in a job, so the job gets copies of its own.
_SSH_INCLUDES = ("/etc/ssh/ssh_config.d/*", "/etc/crypto-policies/back-ends/openssh.config")


@dataclass(frozen=True)
class SharedTree:
    """The mounts that many jobs have in common. A `skeleton` mount's argument is a path among `skeleton`."""

    mounts: list[Mount]
    skeleton: list[Entry]
    # The user's home folder, if each job covers it with an overlay of its own; and what then stays on top.
    home: str | None
    lifted: tuple[str, ...]
    # Folders in it that get overlays too, by relative path.
    user_installs: tuple[str, ...]
    # The rules within /dev/shm, which wait for each job's own.
    in_shm: Rules


def shared_tree(policy: Policy, shared: SharedRules) -> SharedTree:
    rules, home = dict(shared.rules), shared.home
    host_mounts = [mount.point for mount in mounts.mounts()]
    given = [folder("/dev", OPEN, _DEV), _run(policy, rules), *_tmp_folders(policy, rules, host_mounts)]
    if policy.sealed:
        given.append(folder("/", OPEN, _with_folders({"/proc": OPEN, **sealed_links()}, "/")))
    skeleton: dict[str, bytes | str | int] = {"home": OPEN}
    has_home = home != "/" and os.path.isdir(home)
    if has_home:
        given.append(Mount(home, "skeleton", ("home",), READ_ONLY))
        skeleton |= {f"home/{name}": os.fsencode(text) for name, text in shared.home_files.items()}
        for name, path in shared.home_entries.items():
            rules.setdefault(path, access_at(rules, path))
            if path != f"{home}/{name}" and not any(
                inside(parent_of(name), other) for other in shared.home_entries
            ):
                skeleton[f"home/{name}"] = path
    for number, (path, content) in enumerate(_replaced_files(rules).items()):
        skeleton[str(number)] = content
        given.append(Mount(path, "skeleton", (str(number),), READ_ONLY | OPTIONAL))
    _rule_on_sockets(policy, shared, rules)
    # What lies in /dev/shm is mounted with each job's own.
    given += [
        folder(path, CLOSED)
        for path in policy.private
        if os.path.isdir(path) and not inside(path, "/dev/shm")
    ]
    in_shm = {path: access for path, access in rules.items() if inside(parent_of(path), "/dev/shm")}
    rules = {path: access for path, access in rules.items() if not inside(path, "/dev/shm")}
    views = [view for view in policy.spec.views if not _is_own(policy, str(view.at))]
    planned = mount_plan.plan(rules, given, views)
    # Where the home folder itself is granted for writing, an overlay would swallow what is meant for it.
    if not has_home or access_at(rules, home) & CHANGE:
        return SharedTree(planned, _with_folders(skeleton, ""), None, (), (), in_shm)
    within = [mount.at[len(home) + 1 :] for mount in planned if inside(parent_of(mount.at), home)]
    lifted = tuple(name for name in within if not any(inside(parent_of(name), other) for other in within))
    installs = tuple(
        name
        for name in USER_INSTALLS
        if name in lifted and rules.get(f"{home}/{name}") == READ
        if not any(inside(parent_of(point), f"{home}/{name}") for point in (*host_mounts, *rules))
    )
    return SharedTree(planned, _with_folders(skeleton, ""), home, lifted, installs, in_shm)


def own_mounts(policy: Policy, tree: SharedTree, *, with_home: bool) -> list[Mount]:
    """The job's folders in $MUR_HOME, and what it is granted in /dev/shm, over a new one of its own."""
    spec, top = policy.spec, policy.private[0]
    rules = tree.in_shm | {top: NONE} | policy.own
    tmp_flags = mount_plan.flags_for(access_at(rules, str(spec.tmp))) | CREATE
    # Each has a better place already.
    for path in (spec.tmp, *[spec.home] * (not with_home)):
        rules.pop(str(path), None)
    # The job's folder can be listed, for `ls ..`; the folders above it cannot.
    job = str(spec.work.parent)
    listed = _with_folders({job: 0o555}, top, CLOSED) if inside(parent_of(job), top) else []
    given = [Mount("/dev/shm", "new", ("tmpfs", "mode=1777"), NO_DEVICES), folder(top, CLOSED, listed)]
    views = [view for view in spec.views if _is_own(policy, str(view.at))]
    return [*mount_plan.plan(rules, given, views), Mount(TMPDIR, "bind", (str(spec.tmp),), tmp_flags)]


def _is_own(policy: Policy, path: str) -> bool:
    return inside(path, policy.private[0]) or inside(path, "/dev/shm")


def _with_folders(contents: dict[str, bytes | str | int], top: str, mode: int = OPEN) -> list[Entry]:
    """As entries relative to `top`, each after the folders that hold it."""
    entries: dict[str, bytes | str | int] = {}
    for path, content in contents.items():
        parts = path[len(top) :].strip("/").split("/")
        for depth in range(1, len(parts)):
            entries.setdefault("/".join(parts[:depth]), mode)
        entries["/".join(parts)] = content
    return list(entries.items())


def _run(policy: Policy, rules: Rules) -> Mount:
    shown = [os.path.realpath("/etc/resolv.conf")]
    if policy.network.unix_sockets is True:
        shown += [entry.path for entry in entries_of("/run") if entry.path not in SERVICE_MANAGERS]
    shown += [path for pattern in _SHOWN_IN_RUN for path in glob.glob(f"/run/{pattern}")]
    for path in shown:
        rules.setdefault(path, access_at(rules, path))
    rules.pop(TMPDIR, None)
    links = [] if policy.sealed else [link for link in links_in("/run") if link[0] != "tmp"]
    return folder("/run", OPEN, [*links, ("tmp", OPEN)])


def _tmp_folders(policy: Policy, rules: Rules, host_mounts: list[str]) -> list[Mount]:
    """An overlay of each, or else its bare layer. One with a rule of its own is left to that."""
    # The repository around the work folder must not take writes, or commits, that then vanish.
    for top in map(str, policy.cwd.parents):
        if (
            top not in TMP_FOLDERS
            and any(inside(top, path) for path in TMP_FOLDERS)
            and os.path.exists(f"{top}/.git")
        ):
            rules.setdefault(top, access_at(rules, top))
    found, flags = [], mount_plan.flags_for(access_at(policy.own, str(policy.spec.tmp)) | CHANGE)
    for path in TMP_FOLDERS:
        plain = access_at(rules, path) == (NONE if policy.sealed else READ)
        if plain and path not in rules and os.path.realpath(path) == path and os.path.isdir(path):
            # The kernel makes no overlay of a folder with mounts in it. Its entries are then shown singly.
            overlaid = not (policy.sealed or any(inside(parent_of(point), path) for point in host_mounts))
            for entry in () if overlaid or policy.sealed else entries_of(path):
                rules.setdefault(entry.path, READ)
            found.append(Mount(path, "tmp" if overlaid else "bare tmp", (), flags))
    return found


def _replaced_files(rules: Rules) -> dict[str, bytes]:
    replaced = {}
    if os.getuid() == 0:
        alias = {
            "passwd": f"root:x:{ROOT_ALIAS}:{ROOT_ALIAS}:root:{Path('~root').expanduser()}:/bin/bash",
            "group": f"root:x:{ROOT_ALIAS}:",
        }
        additions = {f"/etc/{name}": f"{line}\n".encode() for name, line in alias.items()}
    else:
        additions = dict.fromkeys((path for pattern in _SSH_INCLUDES for path in glob.glob(pattern)), b"")
    for path, addition in additions.items():
        with suppress(OSError):
            if access_at(rules, path := os.path.realpath(path)) == READ:
                replaced[path] = Path(path).read_bytes() + addition
    return replaced


def _rule_on_sockets(policy: Policy, shared: SharedRules, rules: Rules) -> None:
    """A read-only mount does not stop a `connect`, so each socket that the host has now gets a rule."""
    rows = (row.split(maxsplit=7) for row in Path("/proc/net/unix").read_bytes().splitlines())
    for name in {row[7] for row in rows if len(row) == 8 and row[7].startswith(b"/")}:
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(name).st_mode):
                path = os.path.realpath(os.fsdecode(name))
                barred = any(
                    inside(path, top) for top in (*SERVICE_MANAGERS, *shared.denied, *policy.private)
                )
                if policy.network.unix_sockets is not True or barred:
                    if access_at(rules, path) & READ_FILES and not any(
                        inside(path, top) for top in policy.private
                    ):
                        rules[path] = NONE
                elif not policy.sealed:
                    rules[path] = access_at(rules, path) | READ
