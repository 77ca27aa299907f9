"""The first process of a job's pid namespace. It reaps orphans, and starts ordinary commands without a fork.

Forking Python costs more than a short command does. So this process takes a job's rlimits and filters on
itself, once, and uses posix_spawn, stepping into the job's cgroup and namespaces for that moment. A command
that needs other limits is forked by the fork server instead. The capabilities that this process keeps are
what stops a job from tracing it, and exec drops them.
"""

import marshal
import os
import resource
import select
import sys

import _signal  # type: ignore[import-not-found]  # isort: skip
import _socket  # isort: skip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from mur_mcp.process.helper import mount_calls as calls
else:  # the fork server has this folder on its path, and none of our packages
    import mount_calls as calls

# The fields of `spawner.Launch`, less its descriptors.
Launch = tuple[
    str,
    list[str],
    dict[str, str],
    str,
    list[str],
    list[tuple[int, tuple[int, int]]],
    bool,
    bytes,
    tuple[int, ...],
    list[str],
]

# A request is one message, which must fit the socket's buffer.
MOST_BYTES = 1 << 16
_DUMPABLE = 4
_HANDLED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE", "SIGXFSZ", "SIGQUIT", "SIGXCPU")


def _can_spawn_a_session() -> bool:
    """A Python that was built on an old libc, as conda's and uv's are, cannot."""
    try:
        os.posix_spawn("", ["none"], {}, setsid=True)
    except (NotImplementedError, OSError) as error:
        return isinstance(error, OSError)
    return True


_SPAWNS_SESSIONS = _can_spawn_a_session()


class FirstProcess:
    """Takes `(number, signal or launch)` from the fork server, and answers `(number, kind, value)`."""

    def __init__(
        self,
        channel: _socket.socket,
        own_mounts: int,
        umask: int,
        confine: "Callable[[list[int], bytes], None]",
    ) -> None:
        self._channel, self._own_mounts, self._confine = channel, own_mounts, confine
        self._confined = False
        self._commands: dict[int, int] = {}
        self._exits: dict[str, int] = {}
        calls.libc.prctl(_DUMPABLE, 0, 0, 0, 0)
        os.umask(umask)
        _signal.set_wakeup_fd(-1)
        # With no handler, a namespace's first process takes no signal from within it.
        for name in _HANDLED:
            _signal.signal(getattr(_signal, name), _signal.SIG_DFL)
        calls.close_all_but(channel.fileno(), own_mounts)
        os.dup2(1, 2)

    def serve(self) -> None:
        wake, waker = os.pipe()
        os.set_blocking(waker, False)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        watched = select.poll()
        watched.register(wake, select.POLLIN)
        watched.register(self._channel, select.POLLIN)
        while True:
            for descriptor, _ in watched.poll():
                if descriptor == wake:
                    os.read(wake, 4096)
                    self._reap()
                else:
                    self._obey()

    def _obey(self) -> None:
        request, attached, _, _ = self._channel.recvmsg(
            MOST_BYTES, _socket.CMSG_SPACE(64), _socket.MSG_CMSG_CLOEXEC
        )
        descriptors = list(memoryview(attached[0][2]).cast("i")) if attached else []
        number, order = marshal.loads(request)
        if isinstance(order, int):
            for pid in [pid for pid, asked in self._commands.items() if asked == number]:
                os.killpg(pid, order)
        else:
            self._start(number, order, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    def _start(self, number: int, launch: Launch, descriptors: list[int]) -> None:
        """`descriptors` are the three streams, the rulesets, and the namespaces other than this one."""
        program, argv, env, folder, joins, rlimits, _, seccomp, namespaces, exits = launch
        first_namespace = len(descriptors) - len(namespaces) + 1
        if not self._confined:
            self._confine(descriptors[3:first_namespace], seccomp)
            for limit in rlimits:
                resource.setrlimit(*limit)
            self._confined = True
        for path in exits:
            if path not in self._exits:
                self._exits[path] = os.open(path, os.O_WRONLY)
        try:
            for path in joins:
                file = os.open(path, os.O_WRONLY)
                try:
                    os.write(file, b"0")
                finally:
                    os.close(file)
            for namespace in descriptors[first_namespace:]:
                calls.checked(calls.libc.setns(namespace, 0), "setns")
            os.chdir(folder)
            streams = [(os.POSIX_SPAWN_DUP2, descriptors[target], target) for target in range(3)]
            self._commands[os.posix_spawn(program, argv, env, file_actions=streams, setsid=True)] = number
        except (OSError, ValueError) as error:
            failure = str(error)
        else:
            failure = ""
        # If it cannot step back out, it ends here, and the job with it.
        for path in exits:
            os.write(self._exits[path], b"0")
        calls.checked(calls.libc.setns(self._own_mounts, 0), "setns")
        if failure:
            self._channel.send(marshal.dumps((number, "error", failure)))
            self._channel.send(marshal.dumps((number, "exit", 126)))

    def _reap(self) -> None:
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if (number := self._commands.pop(ended[0], None)) is not None:
                    status, cpu = os.waitstatus_to_exitcode(ended[1]), ended[2].ru_utime + ended[2].ru_stime
                    self._channel.send(marshal.dumps((number, "exit", (status, cpu))))
        except ChildProcessError:
            pass


class Handle:
    """The fork server's end of a first process."""

    def __init__(self, pid: int, channel: _socket.socket) -> None:
        self.pid, self.channel = pid, channel
        # The requests that it has yet to end.
        self.numbers: set[int] = set()
        self._limits: object = None

    def start(self, number: int, launch: Launch, descriptors: list[int]) -> bool:
        """False if it is bound by other limits than this launch's, or cannot start this one."""
        limits = (launch[5], launch[7], len(launch[8]), len(descriptors))
        request = marshal.dumps((number, launch))
        if not _SPAWNS_SESSIONS or self._limits not in (None, limits) or len(request) > MOST_BYTES:
            return False
        rights = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
        try:
            self.channel.sendmsg(
                [request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)], _socket.MSG_DONTWAIT
            )
        except OSError:
            return False
        self._limits = limits
        self.numbers.add(number)
        return True

    def signal(self, number: int, signal: int) -> None:
        try:
            self.channel.send(marshal.dumps((number, signal)), _socket.MSG_DONTWAIT)
        except OSError:
            self.kill()

    def kill(self) -> None:
        """Ends every process of its namespace."""
        try:  # noqa: SIM105 (contextlib is a costly import)
            os.kill(self.pid, _signal.SIGKILL)
        except ProcessLookupError:
            pass

    def answer(self) -> tuple[int, str, object] | None:
        """None once it has died."""
        try:
            number, kind, value = marshal.loads(self.channel.recv(MOST_BYTES))
        except (ConnectionError, EOFError):
            return None
        if kind == "exit":
            self.numbers.discard(number)
        return number, kind, value
