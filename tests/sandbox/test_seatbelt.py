"""The macOS back end, as far as Linux can try it. No test here shows what macOS makes of a profile."""

import json
import os
import random
import re
import subprocess
import sys

import pytest

from mur_mcp.config.capabilities import Network
from mur_mcp.sandbox.backends.seatbelt import SeatbeltProfile
from mur_mcp.sandbox.policy import (
    CHANGE,
    EXECUTE,
    LIST,
    NONE,
    READ,
    READ_FILES,
    WRITE,
    access_at,
    inside,
)
from tests.support.mur import REPOSITORY, bootstrap_log, new_marker, processes_with, trace

RULES = {
    "/": READ,
    "/u/.ssh": NONE,
    "/u/p": WRITE,
    "/u/p/a/b/secret": NONE,
    "/u/p/.git": READ,
    "/u/p/c": WRITE,
}
HOSTILE = ['a") (allow default) ("', "b\\", "c\n(allow default)", "d=e ;f", "-D $(g) 'h' é*"]
CONFINES_NOTHING = """#!/bin/bash
printf '%s\\0' "$@" >"$0.arguments"
echo "$http_proxy $MAVEN_OPTS" >"$0.variables"
while [ "$1" != -- ]; do shift; done
shift
exec "$@"
"""


def parsed(text):
    stack = [[]]
    for token in re.findall(r'[()]|#?"[^"]*"|[^\s()]+', text):
        if token == "(":
            stack.append([])
        elif token == ")":
            stack[-2].append(stack.pop())
        else:
            stack[-1].append(token.strip('"'))
    (forms,) = stack
    return forms


def allows(profile, operation, path, folder=False):
    """By the language's rule, that the last match decides."""

    def matches(kind, *terms):
        if kind == "require-all":
            return all(matches(*term) for term in terms)
        if kind in ("local", "remote"):
            return terms[0] == "unix-socket" and matches(*terms[1])
        value = profile.parameters[terms[0][1]] if isinstance(terms[0], list) else terms[0]
        return {"subpath": inside(path, value), "literal": path == value, "vnode-type": folder}.get(kind)

    verdict = False
    for verb, *rest in parsed(profile.text):
        filters = [term for term in rest if isinstance(term, list)]
        if operation in rest and (not filters or any(matches(*term) for term in filters)):
            verdict = verb == "allow"
    return verdict


def test_the_profile_decides_every_path_as_the_policy_does():
    dice = random.Random(18)
    paths = [f"/{a}{b}{c}" for a in ("a", "a-b") for b in ("", "/a", "/b") for c in ("", "/a", "/a.b")]
    for _ in range(12):
        kinds = [NONE, LIST, READ, WRITE, WRITE & ~EXECUTE]
        rules = {path: dice.choice(kinds) for path in dice.sample(["/", *paths], 8)}
        profile = SeatbeltProfile(rules, Network(), ())
        for path in paths:
            access = access_at(rules, path)
            assert allows(profile, "file-read-data", path) == bool(access & READ_FILES)
            assert allows(profile, "file-read-data", path, folder=True) == bool(access & LIST)
            assert allows(profile, "process-exec", path) == bool(access & EXECUTE)
            assert allows(profile, "file-write*", path) == bool(access & CHANGE)


def test_the_folders_above_a_closed_path_cannot_be_renamed():
    profile = SeatbeltProfile(RULES, Network(), ())
    fixed = [form[2][1][1] for form in parsed(profile.text) if form[:2] == ["deny", "file-write-unlink"]]
    assert [profile.parameters[name] for name in fixed] == ["/u/p", "/u/p/a", "/u/p/a/b"]


def test_a_path_is_never_part_of_the_text():
    def made(names):
        return SeatbeltProfile(
            {"/": READ} | {f"/{n}/{name}": WRITE for n, name in enumerate(names)}, Network(), ()
        )

    assert made(HOSTILE).text == made("vwxyz").text
    assert [path[3:] for path in made(HOSTILE).parameters.values()] == ["", *HOSTILE]


@pytest.mark.parametrize(
    ("allow", "port", "reached"),
    [((), None, []), (("one.test",), 4321, ["localhost:4321"]), (("*",), None, ["*:*"])],
)
def test_the_network_is_closed_or_the_proxy_or_open(allow, port, reached):
    text = SeatbeltProfile(RULES, Network(allow=allow), [port] if port else []).text
    assert parsed(text)[1] == ["deny", "default"]
    assert re.findall(r'\(remote (?:ip|tcp|udp) "(.*?)"', text) == reached
    for way_out in ("mDNSResponder", "trustd"):
        assert (way_out in text) == (allow == ("*",))


def test_other_processes_and_xpc_services_are_closed():
    forms = parsed(SeatbeltProfile(RULES, Network(allow=("*",)), ()).text)
    assert ["deny", "process-info*"] in forms
    (sysctls,) = (form[2:] for form in forms if form[:2] == ["allow", "sysctl-read"])
    for name, allowed in (("hw.ncpu", True), ("kern.procargs2", False), ("kern.proc.all", False)):
        assert any(name.startswith(prefix) for _, prefix in sysctls) == allowed
    lookups = [form for form in forms if "mach-lookup" in form]
    assert lookups[-1] == ["deny", "mach-lookup", ["xpc-service-name-prefix", ""]]


@pytest.mark.parametrize("granted", [False, "own", True])
def test_the_hosts_unix_sockets_need_the_grant(granted):
    profile = SeatbeltProfile(RULES, Network(unix_sockets=granted), ())
    assert allows(profile, "network-outbound", "/u/p/own.sock")
    assert allows(profile, "network-outbound", "/var/run/docker.sock") == (granted is True)
    assert not allows(profile, "network-outbound", "/u/.ssh/agent.sock")
    assert not allows(profile, "network-bind", "/var/run/new.sock")


def mac(mur, script):
    stand_in = mur.folder / "sandbox-exec"
    if script:
        stand_in.write_text(script)
        stand_in.chmod(0o755)
    return [sys.executable, str(REPOSITORY / "tests/support/mock_mac.py"), str(stand_in)]


def test_a_sandbox_exec_that_confines_nothing_is_found_out(mur):
    (user := mur.folder / "user").mkdir()
    for name in HOSTILE:
        (user / f".{name}").mkdir()
    path = ":".join([*(f"{user}/.{name}" for name in HOSTILE), os.environ["PATH"]])
    server = mur.serve_process(program=mac(mur, CONFINES_NOTHING), env={"HOME": str(user), "PATH": path})
    refusal = server.error("parallel_jobs", jobs=[{"description": "echo ran"}])
    assert re.search("E-CAP-003.*nothing can confine.*a job could read another", refusal)
    assert f"{mur.home}/config.yaml" in refusal
    mur.write("config.yaml", re.search("`(host: .*?)`", refusal)[1])
    job = server.job("echo ran")
    assert job["output"] == "ran\n"
    assert trace(job, "session_start")[0]["containment_achieved"] == "advisory"
    for said in (" ".join(server.handle["warnings"]), bootstrap_log(job)):
        assert "W-SEC-010" in said
        assert re.search(r"W-SEC-001.*the seatbelt sandbox cannot be used: a job could read another", said)
        assert "signal the server" in said
    floor = mur.shell(containment="scoped")
    assert "E-CAP-003" in server.error("parallel_jobs", jobs=[{"description": "true"}], agent=floor)

    flag, text, *rest = (mur.folder / "sandbox-exec.arguments").read_text().split("\0")
    given = dict(word.removeprefix("-D").split("=", 1) for word in rest[: rest.index("--")])
    assert flag == "-p"
    assert set(given) == set(re.findall(r'\(param "(\w+)"\)', text))
    assert {f"{user}/.{name}" for name in HOSTILE} <= set(given.values())
    assert str(mur.folder) not in text
    proxy, *java = (mur.folder / "sandbox-exec.variables").read_text().split()
    assert f'(remote tcp "localhost:{proxy.rpartition(":")[2]}")' in text
    assert "-Djava.net.preferIPv4Stack=true" in java


def test_doctor_says_why_it_is_not_used(mur):
    script = "#!/bin/sh\necho unbound variable >&2; exit 65"
    doctor = subprocess.run([*mac(mur, script), "doctor", "--json"], env=mur.env, capture_output=True)
    findings = {finding["topic"]: finding for finding in json.loads(doctor.stdout)["findings"]}
    assert not findings["sandbox"]["enforced"]
    assert "65: 'unbound variable" in findings["sandbox"]["detail"]


def test_the_watcher_bounds_memory_and_processes_as_a_best_effort(mur):
    mur.configure(host={"allow_unconfined": True})
    server, marker = mur.serve_process(program=mac(mur, None)), new_marker()
    capsule = mur.shell(resources={"cgroup_memory_bytes": 100 << 20, "cgroup_pids_max": 8})

    def holding(megabytes, seconds):
        program = f'import sys, time; held = b"x" * ({megabytes} << 20); time.sleep(float(sys.argv[1]))'
        return f"{sys.executable} -IS -c '{program}' {seconds}"

    run = server.run(
        f"{holding(60, marker)} & {holding(60, marker)}; wait",
        f"for n in $(seq 12); do setsid sleep {marker} & done; wait",
        f"{holding(30, 1)} & sleep 1 & sleep 1; wait",
        agent=capsule,
    )
    jobs = server.all_jobs(run["run_id"])
    assert [job.get("resource_limit") for job in jobs] == ["cgroup_memory_bytes", "cgroup_pids_max", None]
    assert [job["state"] for job in jobs] == ["failed", "failed", "done"]
    assert not processes_with(marker)
    assert "cannot be used: there is no /" in " ".join(server.handle["warnings"])
    assert "best effort" in " ".join(server.handle["warnings"])
