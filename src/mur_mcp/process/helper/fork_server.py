"""The small single-threaded process that starts every job's processes, and kills them when the server dies.

It runs under `python -I -S` with this folder on its path, so it imports none of our packages. A message is a
length and a marshalled `(request's number, verb, details)`, in both directions, and may carry descriptors.
"""

import ctypes
import fcntl
import marshal
import os
import resource
import select
import struct
import sys
import termios
import time
from types import SimpleNamespace

# The public modules would import enum and more, which every fork then pays for.
import _signal  # type: ignore[import-not-found]  # isort: skip
import _socket  # isort: skip

_PDEATHSIG, _CAPBSET_DROP, _SUBREAPER, _NO_NEW_PRIVS = 1, 24, 36, 38
_LANDLOCK_RESTRICT_SELF, _SECCOMP_CALL = 446, 277 if os.uname().machine == "aarch64" else 317
_NEW_LISTENER, _WAIT_KILLABLE = 8, 32
_MOST_DESCRIPTORS = 32
_CLEAN_UP_SECS = 10

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mur_mcp.process.helper.namespace_keeper import NamespaceKeeper
    from mur_mcp.process.spawner import Launch


class Linux:
    """The calls that only Linux has."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._prctl, self._syscall, self._capset = libc.prctl, libc.syscall, libc.capset
        self._prctl.argtypes = self._syscall.argtypes = [ctypes.c_long] * 5
        self._no_capabilities = (ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))
        # Orphans come to us to be reaped: a zombie still counts against pids.max.
        self._prctl(_SUBREAPER, 1, 0, 0, 0)
        _check(self._prctl(_NO_NEW_PRIVS, 1, 0, 0, 0))
        for capability in range(64):
            self._prctl(_CAPBSET_DROP, capability, 0, 0, 0)

    def filter_calls(self, program: bytes, flags: int = 0) -> int:
        code = ctypes.create_string_buffer(program)
        header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
        return _check(self._syscall(_SECCOMP_CALL, 1, flags, ctypes.addressof(header), 0))

    def trap_calls(self, program: bytes) -> int:
        """Returns the listener. Since Linux 5.19, a signal cannot restart a call that is being answered."""
        try:
            return self.filter_calls(program, _NEW_LISTENER | _WAIT_KILLABLE)
        except OSError:
            return self.filter_calls(program, _NEW_LISTENER)

    def confine(self, rulesets: list[int], program: bytes) -> None:
        _check(self._capset(*self._no_capabilities))
        self._prctl(_PDEATHSIG, _signal.SIGKILL, 0, 0, 0)
        for ruleset in rulesets:
            _check(self._syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0, 0, 0))
        if program:
            self.filter_calls(program)


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _kill(pid: int, number: int = _signal.SIGKILL) -> None:
    try:  # noqa: SIM105 (contextlib is a costly import)
        os.kill(pid, number)
    except OSError:
        pass


def signal_together(pids: list[int], number: int) -> None:
    """All are stopped first, or a shell would take the death of another for its cue to run its next command.

    With parents listed first, none of them sees its child stopped, as a shell with job control would.
    """
    for pid in pids:
        _kill(pid, _signal.SIGSTOP)
    for pid in reversed(pids):
        _kill(pid, number)
        _kill(pid, _signal.SIGCONT)


def _pids_in(path: str) -> list[int]:
    try:
        with open(path, "rb") as file:
            return [int(pid) for pid in file.read().split()]
    except OSError:
        return []


def kill_cgroup(folder: str) -> None:
    """One sweep. On v1, which has no cgroup.kill, forks are refused first so that sweeping ends."""
    for name, value in (("cgroup.kill", b"1"), ("pids.max", b"0")):
        try:
            with open(f"{folder}/{name}", "r+b", buffering=0) as file:
                file.write(value)
        except OSError:
            continue
        if name == "cgroup.kill":
            return
    signal_together([pid for pid in _pids_in(f"{folder}/cgroup.procs") if pid], _signal.SIGKILL)


def remove_cgroups(roots: list[str]) -> bool:
    """Kills and removes whole trees. False while some process has yet to die."""
    for root in roots:
        for folder, _, _ in os.walk(root, topdown=False):
            kill_cgroup(folder)
            try:  # noqa: SIM105
                os.rmdir(folder)
            except OSError:
                pass
    return not any(map(os.path.exists, roots))


class ForkServer:
    """Serves requests one at a time, until the server's end of the socket closes."""

    def __init__(self, requests: int) -> None:
        self._requests = _socket.socket(fileno=requests)
        os.set_inheritable(requests, False)
        self._keeper: NamespaceKeeper | None = None
        self._linux: Linux | None = None
        self._cgroups: list[str] = []
        self._children: dict[int, int] = {}
        # Every process group that may still have members, where no cgroup holds them.
        self._groups: set[int] = set()

    def serve(self) -> None:
        wake, waker = os.pipe()
        os.set_blocking(waker, False)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        # Handled, not ignored: exec keeps an ignored signal so, and a breach would then leave no evidence.
        for number in (_signal.SIGCHLD, _signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGQUIT, _signal.SIGXCPU):
            _signal.signal(number, lambda *_: None)
        for number in (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP):
            _signal.signal(number, lambda *_: sys.exit())
        _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
        watched = select.poll()
        watched.register(wake, select.POLLIN)
        watched.register(self._requests, select.POLLIN)
        try:
            while True:
                for descriptor, _ in watched.poll():
                    if descriptor == wake:
                        os.read(wake, 4096)
                        self._reap()
                    else:
                        self._obey()
        except (EOFError, ConnectionError):
            pass
        finally:
            self._clean_up()

    def _obey(self) -> None:
        head, attached, _, _ = self._requests.recvmsg(4, _socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS))
        descriptors = list(memoryview(attached[0][2]).cast("i")) if attached else []
        size = int.from_bytes(head + self._receive(4 - len(head)))
        number, verb, details = marshal.loads(self._receive(size))
        if verb == "spawn":
            self._spawn(number, SimpleNamespace(**details), descriptors)  # type: ignore[arg-type]
        elif verb == "signal":
            self._signal(number, details)
        elif verb == "forget":
            self._groups.difference_update(details)
            if not self._groups and not self._children:
                self._kill_adopted()
        elif verb == "own":
            self._cgroups = details
        elif self._keeper and verb == "keep":
            self._keeper.keep(*details)
        elif self._keeper and verb == "refresh":
            self._keeper.refresh(details)
        elif self._keeper and verb == "drop":
            self._keeper.drop(details)
        else:
            self._answer(number, verb, details)

    def _signal(self, number: int, signal: int) -> None:
        for pid in (pid for pid, request in self._children.items() if request == number):
            try:
                os.killpg(pid, signal)
            except OSError:  # it has yet to make its group
                _kill(pid, signal)

    def _answer(self, number: int, verb: str, details: "Any") -> None:
        try:
            if verb == "hello":
                is_linux, program = details
                self._linux = Linux() if is_linux else None
                if self._linux and program:
                    self._linux.filter_calls(program)
            elif verb == "isolate":
                self._isolate()
            elif self._keeper and verb == "lend":
                self._reply(number, "descriptor", 0, descriptor := self._keeper.lend(*details))
                os.close(descriptor)
        except OSError as error:
            self._reply(number, "error", str(error))
        self._reply(number, "exit", (0, 0))

    def _isolate(self) -> None:
        self._keeper = __import__("namespace_keeper").NamespaceKeeper()
        # The keeper put us in a new process and user namespace, which undid what `Linux` had set up.
        self._linux = Linux()

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._requests.recv(size - len(data))):
                raise EOFError
            data += more
        return data

    def _reply(self, number: int, verb: str, value: "Any", descriptor: int | None = None) -> None:
        """Children reply too, so each message is short enough to be sent in one piece."""
        body = marshal.dumps((number, verb, value[:400] if verb == "error" else value))
        rights = descriptor and [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))]
        self._requests.sendmsg([len(body).to_bytes(4) + body], rights or [])

    def _spawn(self, number: int, launch: "Launch", descriptors: list[int]) -> None:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        try:
            if self._keeper:
                self._keeper.before_fork(launch.namespaces)
            if not (pid := os.fork()):
                self._become(number, launch, descriptors)
        except OSError as error:
            self._reply(number, "error", str(error))
            self._reply(number, "exit", (126, 0))
        else:
            self._children[pid] = number
            if not (launch.joins or self._keeper):
                self._groups.add(pid)
                self._reply(number, "pid", pid)
        for descriptor in descriptors:
            os.close(descriptor)

    def _become(self, number: int, launch: "Launch", descriptors: list[int]) -> None:
        """`descriptors` are stdin, stdout, stderr and then Landlock rulesets."""
        try:
            os.setsid()
            for path in launch.joins:
                os.write(os.open(path, os.O_WRONLY), b"0")
            for target in range(3):
                os.dup2(descriptors[target], target)
            if launch.terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            if self._keeper:
                self._keeper.join(launch.namespaces)
            os.chdir(launch.folder)
            if self._linux:
                self._linux.confine(descriptors[3:], launch.seccomp)
                if launch.traps:
                    self._reply(number, "listener", 0, self._linux.trap_calls(launch.traps))
            for kind, limit in launch.rlimits.items():
                resource.setrlimit(kind, limit)
            os.execve(launch.program, launch.argv, launch.env)
        except BaseException as error:
            self._reply(number, "error", str(error) or type(error).__name__)
        finally:
            os._exit(126)

    def _reap(self) -> None:
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if (number := self._children.pop(ended[0], None)) is not None:
                    status, cpu = os.waitstatus_to_exitcode(ended[1]), ended[2].ru_utime + ended[2].ru_stime
                    self._reply(number, "exit", (status, cpu))
        except ChildProcessError:
            pass

    def _kill_adopted(self) -> bool:
        if self._keeper:  # each orphan has its own namespace's first process for a parent
            return False
        adopted = _pids_in(f"/proc/self/task/{os.getpid()}/children") if self._linux else []
        for pid in adopted:
            _kill(pid)
        return bool(adopted)

    def _clean_up(self) -> None:
        for number in (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP):
            _signal.signal(number, _signal.SIG_IGN)
        for pid in (*self._children, *(-group for group in self._groups)):
            _kill(pid)
        self._children.clear()
        if self._keeper:
            self._keeper.end_all()
        give_up = time.monotonic() + _CLEAN_UP_SECS
        while time.monotonic() < give_up:
            adopted = self._kill_adopted()
            self._reap()
            if remove_cgroups(self._cgroups) and not adopted:
                break
            time.sleep(0.002)


def main(requests: int) -> None:
    ForkServer(requests).serve()
    os._exit(0)  # the server waits for this, and the interpreter has nothing to finish
