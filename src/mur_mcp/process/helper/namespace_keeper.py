"""The part of the fork server that makes and holds namespaces.

The server names each thing with a key, and does not wait for it to be made: a failure is kept under the key,
and raised by whatever next uses it.
"""

import fcntl
import os
import select
import struct

import _signal  # type: ignore[import-not-found]  # isort: skip
import _socket  # isort: skip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from mur_mcp.process.helper import first_process
    from mur_mcp.process.helper import mount_calls as calls
else:  # the fork server has this folder on its path, and none of our packages
    import first_process
    import mount_calls as calls

# The fields of `mount_plan.Mount`.
Mount = tuple[str, str, "tuple[Any, ...]", int, tuple[str, ...]]

_USER, _MOUNT, _IPC, _PID, _NET = 0x10000000, 0x20000, 0x8000000, 0x20000000, 0x40000000
_PDEATHSIG, _DUMPABLE, _SET_INTERFACE_FLAGS, _RECURSIVE = 1, 4, 0x8914, 0x4000
# Lasts until its input closes, and passes on a request to end to the process $1.
_STAND_IN = "trap 'kill $1; read _' TERM INT HUP; read _"


class NamespaceKeeper:
    """Moves the fork server into a user namespace, where it may mount, and holds what it makes there."""

    def __init__(self, watched: "select.poll", confine: "Callable[[list[int], bytes], None]") -> None:
        """The fork server passes what `watched` reports of a descriptor not its own to `answers`."""
        self._watched, self._confine = watched, confine
        uid, gid = os.getuid(), os.getgid()
        _unshare(_USER | _MOUNT | _PID)
        inner_uid, inner_gid = (uid, gid) if uid else (calls.ROOT_ALIAS, calls.ROOT_ALIAS)
        maps = {"setgroups": "deny", "uid_map": f"{inner_uid} {uid} 1", "gid_map": f"{inner_gid} {gid} 1"}
        for name, text in maps.items():
            file = os.open(f"/proc/self/{name}", os.O_WRONLY)
            calls.checked(calls.libc.write(file, text.encode(), len(text)), name)
            os.close(file)
        calls.checked(calls.libc.mount(None, b"/", None, calls.SLAVE | _RECURSIVE, None), "mount")
        # A process can return only to a pid namespace of this user namespace.
        _carry_on_in_a_child()
        self._umask = os.umask(0)
        self._namespaces = os.open("/proc/self/ns", os.O_PATH)
        self._own_mounts, self._own_pids = self._current("mnt"), self._current("pid")
        calls.attach(stage := calls.new_folder(0o700, ()), calls.STAGE)
        calls.restrict(stage, 0, propagation=calls.UNBINDABLE)
        os.close(stage)
        # For each key: its namespace, None for a staged mount, or why it could not be made.
        self._held: dict[int, int | OSError | None] = {}
        # By key, and by the descriptor of their channel.
        self._first_processes: dict[int, first_process.Handle] = {}
        self._channels: dict[int, first_process.Handle] = {}
        self._staged: set[int] = set()

    def keep(self, key: int, kind: str, arguments: "tuple[Any, ...]") -> None:
        makers: dict[str, Callable[..., int | None]] = {
            "folder": lambda *entries: self._stage(key, calls.new_folder(0o755, entries)),
            "overlay": lambda *layers: self._stage(key, calls.new_overlay(*layers)),
            "pids": lambda *covered: self._new_pids(key, covered),
            "network": self._new_network,
            "ipc": self._new_ipc,
            "mounts": self._new_mounts,
        }
        try:
            self._held[key] = makers[kind](*arguments)
        except OSError as error:
            self._held[key] = error

    def drop(self, keys: list[int]) -> None:
        for key in keys:
            if isinstance(held := self._held.pop(key), int):
                os.close(held)
            if (first := self._first_processes.pop(key, None)) and first.channel.fileno() in self._channels:
                first.kill()
            if key in self._staged:
                self._staged.remove(key)
                calls.detach(f"{calls.STAGE}/{key}")
                os.rmdir(f"{calls.STAGE}/{key}")

    def lend(self, what: str, key: int, family: int) -> int:
        """A new descriptor for the server: the namespace itself, the root in it, or a socket in it."""
        namespace = self._get(key)
        if what == "namespace":
            return os.dup(namespace)
        if what == "socket":

            def new_socket() -> int:
                _enter(namespace)
                return _socket.socket(family).detach()

            _enter(self._own_pids)
            return _from_child(new_socket)
        try:
            _enter(namespace)
            return os.open("/", os.O_PATH)
        finally:
            _enter(self._own_mounts)

    def start(self, number: int, launch: first_process.Launch, descriptors: list[int]) -> bool:
        """Has the namespace's first process start it, if that can."""
        namespaces = [self._get(key) for key in launch[8]]
        return bool(launch[9]) and self._first_processes[launch[8][0]].start(
            number, launch, descriptors + namespaces[1:]
        )

    def signal(self, number: int, signal: int) -> None:
        for first in self._channels.values():
            if number in first.numbers:
                first.signal(number, signal)

    def answers(self, channel: int) -> list[tuple[int, str, object]]:
        first = self._channels[channel]
        if answer := first.answer():
            return [answer]
        self._watched.unregister(channel)
        self._channels.pop(channel).channel.close()
        return [(number, "exit", -_signal.SIGKILL) for number in first.numbers]

    def before_fork(self, keys: tuple[int, ...]) -> None:
        """The first key is the pid namespace's, which only a new process can enter."""
        _enter(self._get(keys[0]))

    def join(self, keys: tuple[int, ...]) -> None:
        # Until its exec, the child holds our descriptors in sight of the job's other processes.
        calls.libc.prctl(_DUMPABLE, 0, 0, 0, 0)
        os.umask(self._umask)
        for key in keys[1:]:
            _enter(self._get(key))

    def end_all(self) -> None:
        """In our own pid namespace, that is every job's processes and no others."""
        try:  # noqa: SIM105
            os.kill(-1, _signal.SIGKILL)
        except ProcessLookupError:
            pass

    def _get(self, key: int) -> int:
        held = self._held.get(key, OSError("the sandbox has ended"))
        if isinstance(held, OSError):
            raise held
        return -1 if held is None else held

    def _current(self, kind: str) -> int:
        return os.open(kind, os.O_RDONLY, dir_fd=self._namespaces)

    def _stage(self, key: int, tree: int) -> None:
        try:
            calls.attach(tree, f"{calls.STAGE}/{key}", calls.CREATE)
            self._staged.add(key)
        finally:
            os.close(tree)

    def _new_network(self) -> int:
        def create() -> int:
            _unshare(_NET)
            fcntl.ioctl(_socket.socket(), _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", 1))
            return os.open("/proc/self/ns/net", os.O_RDONLY)

        # In a child, since we could not return to the host's network.
        _enter(self._own_pids)
        return _from_child(create)

    def _new_ipc(self) -> int:
        _unshare(_IPC)
        return self._current("ipc")

    def _new_pids(self, key: int, covered: tuple[str, ...]) -> int:
        """With its /proc staged. Once empty but for its first process, it can serve another job."""
        _enter(self._own_pids)
        _unshare(_PID)

        def serve(channel: _socket.socket) -> None:
            first_process.FirstProcess(channel, self._own_mounts, self._umask, self._confine).serve()

        pid, channel, proc = _start_child(lambda: calls.new_filesystem("proc"), serve)
        self._first_processes[key] = self._channels[channel.fileno()] = first_process.Handle(pid, channel)
        self._watched.register(channel, select.POLLIN)
        self._stage(key, proc)
        for path in (f"{calls.STAGE}/{key}/{name}" for name in covered):
            calls.restrict(tree := calls.clone(path), calls.READ_ONLY)
            calls.attach(tree, path)
            os.close(tree)
        return self._current("pid_for_children")

    def _new_mounts(self, base: int | None, needs: list[int], mounts: list[Mount]) -> int:
        """A copy of the mount namespace `base`, with these added. Without one, the first is the root."""
        for key in needs:
            self._get(key)
        trees: dict[Mount, int] = {}
        try:
            # All are made while the host's tree is in sight. Inner ones first: their uppers lie in others'.
            for mount in reversed(mounts):
                _unless_absent(mount, lambda mount: trees.setdefault(mount, self._tree(*mount[1:4])))
            if base is not None:
                _enter(self._get(base))
            _unshare(_MOUNT)
            for mount in filter(trees.__contains__, mounts):
                if mount[0] == "/":
                    calls.become_root(trees[mount])
                else:
                    _unless_absent(mount, lambda mount: calls.attach(trees[mount], mount[0], *mount[3:]))
            for (_, kind, _, flags, _), tree in trees.items():
                if kind in ("folder", "skeleton"):
                    calls.restrict(tree, flags, recursive=False)
            return self._current("mnt")
        finally:
            _enter(self._own_mounts)
            for tree in trees.values():
                os.close(tree)

    def _tree(self, kind: str, arguments: "tuple[Any, ...]", flags: int) -> int:
        # These two are restricted last, once the places of other mounts have been made in them.
        if kind == "folder":
            return calls.new_folder(*arguments)
        if kind == "skeleton":
            return calls.clone(*arguments)
        if kind == "borrow":
            try:
                _enter(self._get(arguments[0]))
                return calls.clone(arguments[1], recursive=False)
            finally:
                _enter(self._own_mounts)
        makers: dict[str, Callable[..., int]] = {
            "bind": calls.clone,
            "overlay": calls.new_overlay,
            "new": calls.new_filesystem,
        }
        tree = makers[kind](*arguments)
        try:
            calls.restrict(tree, flags)
        except OSError:
            os.close(tree)
            raise
        return tree


def _carry_on_in_a_child() -> None:
    """The process that the server started becomes a shell, which is small, and each ends with the other."""
    reading, _held_until_exit = os.pipe()
    if child := os.fork():
        try:
            os.dup2(reading, 0)
            os.execv("/bin/sh", ["sh", "-c", _STAND_IN, "mur-mcp fork_server", str(child)])
        finally:
            os._exit(126)
    os.close(reading)
    calls.libc.prctl(_PDEATHSIG, _signal.SIGKILL, 0, 0, 0)


def _unless_absent(mount: Mount, action: "Callable[[Mount], object]") -> None:
    try:
        action(mount)
    except FileNotFoundError:
        if not mount[3] & calls.OPTIONAL:
            raise


def _unshare(kinds: int) -> None:
    calls.checked(calls.libc.unshare(kinds), "unshare")


def _enter(namespace: int) -> None:
    calls.checked(calls.libc.setns(namespace, 0), "setns")


def _from_child(make: "Callable[[], int]") -> int:
    _, channel, descriptor = _start_child(make, lambda channel: None)
    channel.close()
    return descriptor


def _start_child(
    make: "Callable[[], int]", then: "Callable[[_socket.socket], None]"
) -> tuple[int, _socket.socket, int]:
    """A new child's pid, a channel to it, and the descriptor that it made."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    if not (pid := os.fork()):
        try:
            try:
                theirs.sendmsg([b" "], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", make()))])
            except OSError as error:
                theirs.send(str(error).encode())
            else:
                then(theirs)
        finally:
            os._exit(0)
    theirs.close()
    words, attached, _, _ = ours.recvmsg(500, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
    if not (attached and attached[0][2]):
        raise OSError(words.decode().strip() or "too many files are open")
    return pid, ours, struct.unpack("i", attached[0][2])[0]
