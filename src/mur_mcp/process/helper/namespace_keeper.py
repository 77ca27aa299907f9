"""The part of the fork server that makes and holds namespaces.

The server names each thing with a key, and does not wait for it to be made: a failure is kept under the key,
and raised by whatever next uses it.
"""

import fcntl
import os
import struct

import _signal  # type: ignore[import-not-found]  # isort: skip
import _socket  # isort: skip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from mur_mcp.process.helper import mount_calls as calls
else:  # the fork server has this folder on its path, and none of our packages
    import mount_calls as calls

_USER, _MOUNT, _IPC, _PID, _NET = 0x10000000, 0x20000, 0x8000000, 0x20000000, 0x40000000
_PDEATHSIG, _DUMPABLE, _SET_INTERFACE_FLAGS, _RECURSIVE = 1, 4, 0x8914, 0x4000
# Lasts until its input closes, and passes on a request to end to the process $1.
_STAND_IN = "trap 'kill $1; read _' TERM INT HUP; read _"


class _MountOrder:
    """One mount that the server asked for."""

    def __init__(self, at: str, kind: str, arguments: "tuple[Any, ...]", flags: int, *_: object) -> None:
        self.at, self.kind, self.arguments, self.flags = at, kind, arguments, flags


class NamespaceKeeper:
    """Moves the fork server into a user namespace, where it may mount, and holds what it makes there."""

    def __init__(self) -> None:
        uid, gid = os.getuid(), os.getgid()
        _unshare(_USER | _MOUNT | _PID)
        inner_uid, inner_gid = (uid, gid) if uid else (calls.ROOT_ALIAS, calls.ROOT_ALIAS)
        maps = {"setgroups": "deny", "uid_map": f"{inner_uid} {uid} 1", "gid_map": f"{inner_gid} {gid} 1"}
        for name, text in maps.items():
            file = os.open(f"/proc/self/{name}", os.O_WRONLY)
            calls.checked(calls.libc.write(file, text.encode(), len(text)), name)
            os.close(file)
        calls.checked(calls.libc.mount(None, b"/", None, calls.SLAVE | _RECURSIVE, None), "mount")
        # After forking into a job's pid namespace we must go back to ours, and the kernel allows that only
        # for one that our user namespace owns. Only a child enters the one that was just made.
        _carry_on_in_a_child()
        self._umask = os.umask(0)
        self._namespaces = os.open("/proc/self/ns", os.O_PATH)
        self._own_mounts, self._own_pids = self._current("mnt"), self._current("pid")
        calls.attach(stage := calls.new_folder(0o700, ()), calls.STAGE)
        calls.restrict(stage, 0, propagation=calls.UNBINDABLE)
        os.close(stage)
        # For each key: its namespace, None for a staged mount, or why it could not be made.
        self._held: dict[int, int | OSError | None] = {}
        # For each pid namespace, a channel to its first process. Closing it ends every process there.
        self._lifelines: dict[int, _socket.socket] = {}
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
            if key in self._lifelines:
                self._lifelines.pop(key).close()
            if key in self._staged:
                self._staged.remove(key)
                calls.detach(f"{calls.STAGE}/{key}")
                os.rmdir(f"{calls.STAGE}/{key}")

    def refresh(self, key: int) -> None:
        """Has a staged overlay look at its lower folder anew."""
        if key in self._staged:
            try:  # noqa: SIM105 (contextlib is a costly import)
                calls.refresh(f"{calls.STAGE}/{key}")
            except OSError:
                # A kernel that cannot do this shows a job what its project's running jobs see.
                pass

    def lend(self, what: str, key: int, family: int) -> int:
        """A new descriptor for the server: the namespace itself, the root in it, or a socket in it."""
        namespace = self._get(key)
        if what == "namespace":
            return os.dup(namespace)
        if what == "socket":

            def new_socket() -> int:
                _enter(namespace)
                return _socket.socket(family).detach()

            return self._from_child(new_socket)
        try:
            _enter(namespace)
            return os.open("/", os.O_PATH)
        finally:
            _enter(self._own_mounts)

    def before_fork(self, keys: tuple[int, ...]) -> None:
        """Only a new process can enter a pid namespace, so that one is chosen before the fork."""
        for key in keys:
            namespace = self._get(key)
            if key in self._lifelines:
                _enter(namespace)

    def join(self, keys: tuple[int, ...]) -> None:
        # Until its exec, the child holds our descriptors in sight of the job's other processes.
        calls.libc.prctl(_DUMPABLE, 0, 0, 0, 0)
        os.umask(self._umask)
        for key in keys:
            if key not in self._lifelines:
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

        return self._from_child(create)

    def _from_child(self, make: "Callable[[], int]") -> int:
        """For work in another network namespace, from which we could not return to the host's."""
        _enter(self._own_pids)
        channel, descriptor = _start_child(make)
        channel.close()
        return descriptor

    def _new_ipc(self) -> int:
        _unshare(_IPC)
        return self._current("ipc")

    def _new_pids(self, key: int, covered: tuple[str, ...]) -> int:
        """Stages its /proc, with the `covered` entries read-only. Once emptied, it can serve another job."""
        _enter(self._own_pids)
        _unshare(_PID)
        self._lifelines[key], proc = _start_child(lambda: calls.new_filesystem("proc"))
        self._stage(key, proc)
        for path in (f"{calls.STAGE}/{key}/{name}" for name in covered):
            calls.restrict(tree := calls.clone(path), calls.READ_ONLY)
            calls.attach(tree, path)
            os.close(tree)
        return self._current("pid_for_children")

    def _new_mounts(self, base: int | None, needs: list[int], orders: "list[tuple[Any, ...]]") -> int:
        """A copy of the mount namespace `base`, with these added. Without one, the first is the root."""
        for key in needs:
            self._get(key)
        mounts = [_MountOrder(*order) for order in orders]
        trees: dict[_MountOrder, int] = {}
        try:
            # Their sources are host paths, so all are made before we leave our own mount namespace.
            for mount in mounts:
                _unless_absent(mount, lambda mount: trees.setdefault(mount, self._tree(mount)))
            if base is not None:
                _enter(self._get(base))
            _unshare(_MOUNT)
            for mount in filter(trees.__contains__, mounts):
                if mount.at == "/":
                    calls.become_root(trees[mount])
                else:
                    _unless_absent(mount, lambda mount: calls.attach(trees[mount], mount.at, mount.flags))
            for mount, tree in trees.items():
                if mount.kind == "folder":
                    calls.restrict(tree, mount.flags, recursive=False)
            return self._current("mnt")
        finally:
            _enter(self._own_mounts)
            for tree in trees.values():
                os.close(tree)

    def _tree(self, mount: _MountOrder) -> int:
        kind, arguments = mount.kind, mount.arguments
        # It is restricted last, once the places of other mounts have been made in it.
        if kind == "folder":
            return calls.new_folder(*arguments)
        if kind == "borrow":
            try:
                _enter(self._get(arguments[0]))
                return calls.clone(arguments[1], recursive=False)
            finally:
                _enter(self._own_mounts)
        tree = calls.clone(*arguments) if kind == "bind" else calls.new_filesystem(*arguments)
        try:
            calls.restrict(tree, mount.flags)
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


def _unless_absent(mount: _MountOrder, action: "Callable[[_MountOrder], object]") -> None:
    try:
        action(mount)
    except FileNotFoundError:
        if not mount.flags & calls.OPTIONAL:
            raise


def _unshare(kinds: int) -> None:
    calls.checked(calls.libc.unshare(kinds), "unshare")


def _enter(namespace: int) -> None:
    calls.checked(calls.libc.setns(namespace, 0), "setns")


def _start_child(make: "Callable[[], int]") -> tuple[_socket.socket, int]:
    """A channel to a new child, and the descriptor that it made. The child lives until the channel closes."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    if not os.fork():
        try:
            # It may be a pid namespace's first process. With these settings it reaps the orphans there,
            # takes no signal from them, and shows them none of our descriptors.
            calls.libc.prctl(_DUMPABLE, 0, 0, 0, 0)
            for number in range(1, _signal.SIGSYS):
                if callable(_signal.getsignal(number)):
                    _signal.signal(number, _signal.SIG_IGN)
            made = make()
            calls.close_all_but(theirs.fileno(), made)
            os.dup2(1, 2)
            theirs.sendmsg([b" "], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", made))])
            theirs.recv(1)
        except OSError as error:
            theirs.send(str(error).encode())
        finally:
            os._exit(0)
    theirs.close()
    words, attached, _, _ = ours.recvmsg(500, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
    if not (attached and attached[0][2]):
        raise OSError(words.decode().strip() or "too many files are open")
    return ours, struct.unpack("i", attached[0][2])[0]
