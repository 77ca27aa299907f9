"""The back end for macOS: each process starts through sandbox-exec, under a profile made from the policy.

No real Mac has run it, so it is used only where the self-check passes.
"""

import os
import socket
from collections.abc import Iterator, Sequence

from mur_mcp.config.capabilities import Network
from mur_mcp.process.spawner import Launch, Spawner
from mur_mcp.sandbox.backend import Backend, Confinement
from mur_mcp.sandbox.own_folders import ShortTmp
from mur_mcp.sandbox.policy import CHANGE, EXECUTE, LIST, READ_FILES, Policy, Rules, access_at, parent_of

# Never from PATH, which a job may have a hand in.
SANDBOX_EXEC = "/usr/bin/sandbox-exec"

_BASE = """(version 1)
(deny default)
(allow process-fork pseudo-tty file-read-metadata ipc-posix-sem ipc-posix-shm)
(allow user-preference-read (preference-domain "kCFPreferencesAnyApplication"))
(deny process-info*)
(allow signal process-info* mach-priv-task-port (target same-sandbox))
(allow sysctl-write (sysctl-name "kern.grade_cputype") (sysctl-name "kern.tcsm_enable"))
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow iokit-get-properties)
(allow file-read-data (literal "/"))
(allow system-socket (socket-domain AF_UNIX))"""
# What toolchains ask about the machine. Other processes' arguments and variables are not among it.
_SYSCTLS = (
    "hw. machdep.cpu. machdep.ptrauth_enabled kern.os kern.version kern.hostname kern.argmax kern.max "
    "kern.ngroups kern.boot kern.usrstack kern.tcsm_ kern.secure_kernel kern.hv_ kern.iossupportversion "
    "kern.ipc.somaxconn kern.sysv. kern.proc.pid. kern.proc.pgrp. vm.loadavg vm.pagesize vm.swapusage "
    "sysctl. net.routetable. security.mac.lockdown_mode_state"
)
_SERVICES = (
    "system.opendirectoryd.libinfo system.opendirectoryd.membership bsd.dirhelper cfprefsd.agent "
    "cfprefsd.daemon logd system.logger system.notification_center PowerManagement.control FSEvents"
)
# trustd and ocspd fetch URLs for their callers, so only a job with the network open has them.
_TLS_SERVICES = "SecurityServer securityd.xpc trustd trustd.agent ocspd SystemConfiguration.configd"
_DNS_SERVICES = "SystemConfiguration.DNSConfiguration networkd dnssd.service"
_JAVA_OPTIONS = ("JAVA_TOOL_OPTIONS", "MUR_JAVA_OPTIONS", "MAVEN_OPTS", "GRADLE_OPTS")
# A rule for one operation outranks any for its family, so every rule names the same ones.
_READ = "file-read-data file-read-xattr"
_OPERATIONS = {READ_FILES: _READ, EXECUTE: "process-exec", CHANGE: "file-write*"}
# The extension marks the terminals that the job opened itself; the user's others stay closed.
_LAST = f"""(allow {_READ} file-write* (subpath "/dev/fd") (literal "/dev/ptmx") (literal "/dev/dtracehelper")
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (subpath "/dev"))
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(deny mach-lookup (xpc-service-name-prefix ""))
(deny system-fcntl (fcntl-command 80 110))"""


class Seatbelt(Backend):
    """Confines files, signals and the network. A closed job reaches only its proxy and gateways."""

    name = "seatbelt"
    proxies = True

    async def start(self, spawner: Spawner) -> None:
        if not os.access(SANDBOX_EXEC, os.X_OK):
            raise OSError(f"there is no {SANDBOX_EXEC}")

    def confine(self, policy: Policy, outer: Confinement | None) -> Confinement:
        return SeatbeltConfinement(policy, outer)


class SeatbeltProfile:
    """A profile's text, and its parameters. No path is ever part of the text, which is a program."""

    def __init__(self, rules: Rules, network: Network, ports: Sequence[int]) -> None:
        # Of the rules that match, the last decides, so a folder comes before all that it holds.
        self._rules = dict(sorted(rules.items()))
        self._names: dict[str, str] = {}
        sysctls = " ".join(f'(sysctl-name-prefix "{prefix}")' for prefix in _SYSCTLS.split())
        lines = [
            _BASE,
            f"(allow sysctl-read {sysctls})",
            _lookups(_SERVICES),
            *self._files(),
            *self._unix_sockets(network),
        ]
        self.text = "\n".join([*lines, *_internet(network, ports), *self._fixed_names(), _LAST])
        self.parameters = {name: path for path, name in self._names.items()}

    def _parameter(self, path: str) -> str:
        return f'(param "{self._names.setdefault(path, f"P{len(self._names)}")}")'

    def _above(self, path: str) -> int:
        return 0 if path == "/" else access_at(self._rules, parent_of(path))

    def _files(self) -> Iterator[str]:
        for path, access in self._rules.items():
            if access == self._above(path):
                continue
            beneath = f"(subpath {self._parameter(path)})"
            for right, operations in _OPERATIONS.items():
                yield f"({'allow' if access & right else 'deny'} {operations} {beneath})"
            if access & LIST and not access & READ_FILES:
                yield f"(allow {_READ} (require-all {beneath} (vnode-type DIRECTORY)))"

    def _fixed_names(self) -> Iterator[str]:
        """Rules go by name, so a rename would free what is closed, and a link could replace a work folder."""
        fixed = set[str]()
        for path, access in self._rules.items():
            if access & CHANGE and not self._above(path) & CHANGE and os.path.isdir(path):
                fixed.add(path)
            if self._above(path) & ~access:
                while path != "/":
                    fixed.add(path)
                    path = parent_of(path)
        for path in sorted(fixed):
            if access_at(self._rules, path) & CHANGE:
                yield f"(deny file-write-unlink (literal {self._parameter(path)}))"

    def _unix_sockets(self, network: Network) -> Iterator[str]:
        """Its own are those where it may write. With the grant, it has all that it can see."""
        reach = READ_FILES if network.unix_sockets is True else CHANGE
        for path, access in self._rules.items():
            for operations, end, right in (
                ("network-bind network-inbound", "local", CHANGE),
                ("network-outbound", "remote", reach),
            ):
                if (access ^ self._above(path)) & right:
                    verb = "allow" if access & right else "deny"
                    yield f"({verb} {operations} ({end} unix-socket (subpath {self._parameter(path)})))"


def _lookups(services: str) -> str:
    names = " ".join(f'(global-name "com.apple.{name}")' for name in services.split())
    return f"(allow mach-lookup {names})"


def _internet(network: Network, ports: Sequence[int]) -> Iterator[str]:
    if network.open:
        yield _lookups(f"{_TLS_SERVICES} {_DNS_SERVICES}")
        yield "(allow system-socket)"
        yield '(allow network-bind network-inbound (local ip "*:*"))'
        yield '(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))'
    else:
        yield from (f'(allow network-outbound (remote tcp "localhost:{port}"))' for port in ports)


class SeatbeltConfinement(Confinement):
    def __init__(self, policy: Policy, outer: Confinement | None) -> None:
        self._policy = policy
        if outer:
            self._short, self.home, self.tmp = None, outer.home, outer.tmp
        else:
            self.home, self._short = policy.home_plan.folder, ShortTmp(policy)
            self.tmp = self._short.path
        self._ports: list[int] = []

    async def listener(self) -> socket.socket | None:
        listener = socket.create_server(("127.0.0.1", 0))
        self._ports.append(listener.getsockname()[1])
        return listener

    async def wrap(self, launch: Launch) -> Launch:
        policy = self._policy
        rules = policy.rules | {self.tmp: policy.access(str(policy.spec.tmp))}
        profile = SeatbeltProfile(rules, policy.network, self._ports)
        parameters = [f"-D{name}={path}" for name, path in profile.parameters.items()]
        # Apple's tools would keep these in the user's own temporary folder, which is closed.
        env = {"xcrun_db": f"{self.tmp}/xcrun_db", "CLANG_MODULE_CACHE_PATH": f"{self.home}/.cache/clang"}
        env |= launch.env
        # Java would dial the proxy as ::ffff:127.0.0.1, which a profile's `localhost` does not cover.
        for name in env.keys() & _JAVA_OPTIONS if self._ports else ():
            env[name] += " -Djava.net.preferIPv4Stack=true"
        return launch._replace(
            program=SANDBOX_EXEC,
            argv=[SANDBOX_EXEC, "-p", profile.text, *parameters, "--", launch.program, *launch.argv[1:]],
            env=env,
        )

    async def close(self, *, emptied: bool) -> None:
        if self._short:
            await self._short.remove()
