"""Naming the grant that a command lacked.

The kernel does not tell us of a denial, so hints are drawn from the command's words and from its errors. A
path or a variable is named only if it is really closed to the job.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from mur_mcp.config.capabilities import GrantKind, Grants
from mur_mcp.config.hosts import grant_line
from mur_mcp.sandbox.backend import Backend
from mur_mcp.sandbox.command_line import seen_from, simple_commands
from mur_mcp.sandbox.environment import steers
from mur_mcp.sandbox.policy import (
    CHANGE,
    READ_FILES,
    TMP_FOLDERS,
    Policy,
    inside,
    is_tools,
    parent_of,
)

_DENIED = re.compile(
    r"Permission denied|EACCES|Operation not permitted|AccessDenied|Read-only file system|EROFS"
)
_ABSENT = re.compile(
    r"(?i)no such file|ENOENT|not found|not exist|not appear to be|can(no|')t (open|find|access)"
)
_WROTE = re.compile(
    r"(?i)read-only file|EROFS|mkdir|(not|unable to|failed to) (create|touch|remove|write|move|lock)"
)
_QUOTED = re.compile(r"""['"`‘]([^'"`‘’\n]+)['"`’]""")
_WORD = re.compile(r"""[^\s'"`‘’:,;=()\[\]<>]+""")
# Programs that change every path which they are given, and those that change the last.
_CHANGE_ALL = ("touch", "mkdir", "rm", "rmdir", "tee", "mv", "chmod", "truncate")
_CHANGE_LAST = ("cp", "rsync", "install", "ln")
# These change a link itself, and not what it leads to.
_CHANGE_LINKS = ("rm", "mv", "ln")
_MOST_WORDS, _MOST_NAMED = 300, 4
_NETWORK = re.compile(
    r"name resolution|resolve host|EAI_AGAIN|[Ss]ocket|[Cc]onnect|Name or service|Network is unreachable"
)
_TERMINAL = re.compile(r"\bpty\b|openpty|/dev/pt|fork failed|pseudo-?terminal", re.IGNORECASE)
_LOGIN = re.compile(
    r"\bE?40[137]\b|ENEEDAUTH|[Uu]nauthori[sz]ed|[Aa]uthentication (failed|required)|could not read Username"
    r"|No matching distribution|no token found"
)
_TOOLS = re.compile(r"\b(npm|yarn|pip|uv|cargo|go|maven|git|proxy)\b", re.IGNORECASE)
_GUARDED = re.compile(
    r"\.git/\S*(config|hooks)\b.*(resource busy|EBUSY)|(resource busy|EBUSY).*(config|hooks)\b"
)
_SSH = re.compile(r"Permission denied \(publickey|Host key verification failed")
_NO_TASK = re.compile(
    r"(fork|pthread_create|spawn)\b[^\n]*(Resource temporarily unavailable|EAGAIN)|can't start new thread"
    r"|unable to create (new )?native thread|failed to create new OS thread"
)


def process_limit_hint(output: str, most: int) -> str | None:
    """For a job with no cgroup, where nothing counts the forks that were refused."""
    if not _NO_TASK.search(output):
        return None
    return (
        f"hint: with no cgroup, a job may add {most} processes and threads to those of your account; "
        "capabilities.resources.max_processes raises that."
    )


class Evidence:
    """One command's words and errors, read against the policy that it ran under."""

    def __init__(self, policy: Policy, command: str, output: str, failed: bool) -> None:
        self._policy, self._command, self._output, self._failed = policy, command, output, failed
        self._commands = list(simple_commands(command))

    def hint(self, backend: Backend | None, withheld: Sequence[str], hosts: Sequence[str]) -> str | None:
        """`backend` is None if nothing confined it. `hosts` are those that the proxy refused."""
        needs, denied = self._paths() if backend else ({}, [])
        needs |= {("env", name): f"${name}" for name in withheld if self._names(name)}
        if self._failed and not hosts and _LOGIN.search(self._output):
            files = self._of_tools(self._policy.reach.redacted) if backend else ()
            needs |= {("read", file): f"the login in {self._shown(file)}" for file in files}
            steering = [name for name in withheld if steers(name, self._output)]
            needs |= {("env", name): f"${name}" for name in steering}
        if (
            self._failed
            and backend
            and _SSH.search(self._output)
            and os.path.isdir(ssh := f"{self._policy.home}/.ssh")
        ):
            needs |= {} if self._policy.access(ssh) else {("read", ssh): "~/.ssh"}
        found = []
        if needs := dict(list(needs.items())[: 2 * _MOST_NAMED]):
            grants = Grants.of([*self._policy.spec.grants.pairs(), *needs]).model_dump(exclude_defaults=True)
            closed = ", ".join(dict.fromkeys(needs.values()))
            found.append(
                f"the job was not given {closed}; pass grants: {json.dumps(grants, ensure_ascii=False)}"
            )
        if denied:
            found.append(
                f"capabilities.filesystem closes {', '.join(denied[:_MOST_NAMED])}, whatever is granted"
            )
        if self._failed and backend and (rest := self._guesses(backend, hosts, explained=bool(found))):
            found.append(f"if the sandbox denied this: {'; '.join(rest)}")
        return f"hint: {'. '.join(found)}" if found else None

    def _paths(self) -> tuple[dict[tuple[GrantKind, str], str], list[str]]:
        """The grants for the closed paths that were named, each with its name; and those that none opens."""
        policy, needs, denied = self._policy, dict[tuple[GrantKind, str], str](), list[str]()
        named: dict[str, tuple[bool, bool]] = {}
        words = [(word, writes, False) for word, writes in islice(self._in_command(), _MOST_WORDS)]
        words += [(word, writes, True) for word, writes in self._in_errors()][-_MOST_WORDS:]
        for word, writes, complained in words:
            if path := self._resolved(word):
                before = named.get(path, (False, False))
                named[path] = before[0] or writes, before[1] or complained
        for path, (writes, complained) in named.items():
            access, exists = policy.access(path), os.path.lexists(path)
            if self._is_the_jobs(path, writes) or access & (CHANGE if writes else READ_FILES):
                # What may be read, and was refused, was to be written.
                writes = (
                    complained
                    and not access & CHANGE
                    and self._is_refused(path)
                    and not self._is_the_jobs(path, True)
                )
                if not writes:
                    continue
            writes |= complained and not exists and (self._is_refused(path) or self._was_redirected(path))
            if inside(path, str(policy.spec.work)) or any(inside(path, top) for top in policy.denied):
                denied += [self._shown(path)] * (complained or (exists and not writes))
            elif writes:
                needs["write", self._to_write(path)] = self._shown(path)
            elif exists and (complained or self._lists or not inside(str(policy.cwd), path)):
                needs["read", path] = self._shown(path)
        # A grant to write opens the path for reading too.
        implied = {("read", path) for kind, path in needs if kind == "write"}
        return {need: name for need, name in needs.items() if need[1] != "/" and need not in implied}, denied

    def _in_command(self) -> Iterator[tuple[str, bool]]:
        """Each word, and whether it is to be written."""
        for folder, words in self._commands:
            program = os.path.basename(words[0])
            every = program in _CHANGE_ALL or (program, "push" in words) == ("git", True)
            last = (
                program in _CHANGE_LAST
                or (program, "-i" in words) == ("sed", True)
                or (program == "git" and not {"clone", "init", "worktree"}.isdisjoint(words[:-2]))
            )
            for number, (before, word) in enumerate(zip(["", *words], words, strict=False)):
                is_output = before == "-o" or word.startswith("of=")
                name = word.rpartition("=")[2]
                if is_output or not (program in ("echo", "printf") or name.startswith("-")):
                    writes = is_output or (number > 0 and (every or (last and number == len(words) - 1)))
                    path = seen_from(folder, name)
                    if writes and program in _CHANGE_LINKS and os.path.islink(self._policy.cwd / path):
                        path = os.path.dirname(path)
                    yield path, writes

    def _in_errors(self) -> Iterator[tuple[str, bool]]:
        pushes = bool(re.search(r"\bgit\b[^;&|]*\bpush\b", self._command))
        folder = next((each for each, _ in reversed(self._commands) if each), "")
        for line in self._output.splitlines():
            if _DENIED.search(line) or _ABSENT.search(line):
                writes = bool(_WROTE.search(line)) or (pushes and "git repository" in line)
                quoted = _QUOTED.findall(line)
                # A program's name stands first, and of `cannot move A to B` only the last is written.
                for word in quoted or _WORD.findall(line.partition(": ")[2] or line):
                    is_target = word == quoted[-1] if quoted else word[0] in "/~."
                    yield seen_from(folder, word), writes and is_target

    def _resolved(self, word: str) -> str | None:
        """The real path on the host that a word means, unless it lies in the server's own folders."""
        policy, word = self._policy, os.fsdecode(word.encode(errors="replace"))
        word = re.sub(r"^(~|\$HOME|\$\{HOME})(?=/|$)", lambda _: policy.home, word.removeprefix("file://"))
        if inside(word, folder := policy.home_plan.folder):
            word = policy.home + word[len(folder) :]
        # Of a pattern, the folder before it counts.
        word = re.sub(r"[^/]*[*?\[{].*", "", word)
        if not word or "\0" in word or "$" in word or "://" in word:
            return None
        path = os.path.realpath(os.path.join(policy.cwd, word))
        special = any(inside(path, top) for top in ("/proc", "/dev", "/sys", "/run/tmp"))
        return (
            None if special or (policy.is_private(path) and not inside(path, str(policy.spec.work))) else path
        )

    def _is_the_jobs(self, path: str, writes: bool) -> bool:
        """Whether the job has a place of its own at this path, so that it needs nothing of the host's."""
        policy = self._policy
        if inside(parent_of(path), policy.home) and is_tools(name := path[len(policy.home) + 1 :]):
            if policy.access(path) & READ_FILES:
                return writes and not self._is_refused(path)
            own = (f"{top}/{name}" for top in (policy.home_plan.folder, f"{policy.home_plan.lasting}/home"))
            made = any(os.path.exists(place) and os.stat(place).st_mode & 0o400 for place in own)
            return made or not os.path.lexists(path)
        if policy.remaps and any(inside(path, top) for top in TMP_FOLDERS) and not inside(path, policy.home):
            return not any(inside(path, top) for top in policy.reach.named)
        # `ls ~` shows the names that are there.
        return path == policy.home and not (
            self._lists and re.search(r"\b(find|du|grep|rg|tree)\b", self._command)
        )

    @property
    def _lists(self) -> bool:
        """Whether it looks into a folder above its own. `cd ..` alone needs no grant."""
        return bool(
            re.search(r"\b(ls|find|du|grep|rg|tree)\b[^;&|]*\s(\.\.|~|\$HOME)/?(\s|;|$)", self._command)
        )

    def _was_redirected(self, path: str) -> bool:
        """The shell could not make a file, in a folder that only the host has."""
        by_shell = re.search(
            rf": (line )?\d+: (cannot create )?\S*/{re.escape(os.path.basename(path))}: ", self._output
        )
        return bool(by_shell) and os.path.isdir(parent_of(path)) and not self._policy.access(path)

    def _is_refused(self, path: str) -> bool:
        lines = (line for line in self._output.splitlines() if os.path.basename(path) in line)
        readable = not os.path.exists(path) or os.access(path, os.W_OK)
        return readable and any(
            _DENIED.search(line) and (self._policy.access(path) or not os.path.lexists(path))
            for line in lines
        )

    def _to_write(self, path: str) -> str:
        """A file is replaced and removed in its folder, so that is what to grant, unless it is the home."""
        while not os.path.isdir(path) and parent_of(path) != self._policy.home:
            path = parent_of(path)
        return path

    def _names(self, variable: str) -> bool:
        name = re.escape(variable)
        if re.search(rf"\b{name}=", self._command):
            return False
        # A plain word such as DISPLAY or MAIL stands in much output that means no variable.
        in_output = "_" in variable.strip("_") and re.search(rf"\b{name}\b", self._output)
        in_command = re.search(rf"""(\$\{{?|(?i:env)\w*\W{{1,3}}(get\W\W)?){name}\b""", self._command)
        return bool(in_command or in_output) or steers(variable, self._command)

    def _of_tools(self, settings: Sequence[str]) -> Sequence[str]:
        """Those of the tools that the output names, or else the first few."""
        tools = {tool.lower() for tool in _TOOLS.findall(f"{self._command} {self._output}")}
        named = [name for name in settings if any(tool in self._shown(name).lower() for tool in tools)]
        return named or settings[:_MOST_NAMED]

    def _shown(self, path: str) -> str:
        return f"~{path[len(self._policy.home) :]}" if inside(path, self._policy.home) else path

    def _guesses(self, backend: Backend, hosts: Sequence[str], *, explained: bool) -> list[str]:
        output, network, landlock = self._output, self._policy.network, backend.name == "landlock"
        denied, offline = bool(_DENIED.search(output)), bool(_NETWORK.search(output))
        closed = not (network.open or (network.allow and backend.proxies))
        hints = {
            "a job reads only the system, toolchains and its project, and writes only in its folders; "
            "`grants` opens a path": denied and not explained,
            "it cannot open a terminal without namespaces; capabilities.filesystem.write: "
            "[/dev/ptmx, /dev/pts] grants that, and with it your other terminals": landlock
            and _TERMINAL.search(output),
            "without namespaces it cannot write in /tmp, list a folder above a closed one, or mount; "
            "`mur-mcp doctor` gives the fix": denied and landlock,
            "the guard on git's hooks and config kept the last of a .git; the same command now removes it": (
                _GUARDED.search(output)
            ),
            "its own sandbox needs capabilities.filesystem.write: [/proc]": landlock
            and "No usable sandbox" in output,
            f"the proxy refused hosts; {grant_line(hosts)} grants them": hosts,
            "only its proxy leads out, so a program must honour $HTTPS_PROXY; "
            'capabilities.network.allow: ["*"] opens the network': offline
            and not (closed or network.open or hosts),
            'its network is closed; capabilities.network.allow: ["*"] opens it': offline and closed,
            "capabilities.network.unix_sockets: true lets it reach the host's Unix sockets": offline
            and (denied or closed or "sock" in output)
            and network.unix_sockets is not True,
        }
        return [hint for hint, applies in hints.items() if applies]
