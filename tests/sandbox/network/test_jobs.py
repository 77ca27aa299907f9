"""Real jobs, through an MCP client. Every server is on loopback, and the server's resolver is scripted."""

import json
import socket
import sys
from urllib.parse import urlsplit

import pytest

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.hosts import grant_line
from tests.support.model import call
from tests.support.mur import Gate, free_port, trace, until
from tests.support.network import dial, read_all
from tests.support.sandboxes import run, sandboxes

pytestmark = pytest.mark.needs("sandbox")

FETCH = """
import sys, urllib.request
print(urllib.request.urlopen(sys.argv[1]).read().decode())
"""
# Listens on a port, and answers each client with a word.
SERVE = """
import socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    with listener.accept()[0] as client:
        client.sendall(sys.argv[2].encode() + b"\\n")
"""


@pytest.fixture
def scripted(mur, names, monkeypatch):
    """The server, with the helper programs in its project."""
    names.install(monkeypatch)
    (mur.project / "fetch.py").write_text(FETCH)
    (mur.project / "serve.py").write_text(SERVE)
    return mur.serve()


def fetch(url):
    return f"{sys.executable} -IS fetch.py '{url}'"


def serve(port, word):
    return f"{sys.executable} -IS serve.py {port} {word}"


def ask(port):
    return f"cat </dev/tcp/127.0.0.1/{port}"


def ask_until_answered(port):
    return f"until {ask(port)}; do sleep 0.02; done 2>/dev/null"


def listing(mur, *allow, name="listed", **more):
    return mur.shell(name, network={"allow": list(allow)}, **more)


def test_a_refusal_is_shown_with_the_line_that_grants_it(mur, scripted, site):
    command = fetch(f"http://one.test:{site.port}/")
    refused = scripted.job(f"{command}; true", agent=listing(mur, "one.test"), cwd=mur.project)
    assert refused["denied_hosts"] == [f"one.test:{site.port}", f"127.0.0.1:{site.port}"]
    assert grant_line(refused["denied_hosts"]) in scripted.text
    assert site.connections == 0
    granted = scripted.job(command, agent=listing(mur, *refused["denied_hosts"]), cwd=mur.project)
    assert json.loads(granted["output"])["line"] == "GET / HTTP/1.1"
    assert "denied_hosts" not in granted
    assert "W-SEC-003" not in str(scripted.handle)


def test_a_redirect_is_checked_like_any_request(mur, scripted, site):
    commands = [
        fetch(f"http://one.test:{site.port}/redirect?to=http://{name}:{site.port}/end")
        for name in ("two.test", "a.one.test")
    ]
    capsule = listing(mur, "one.test", "*.one.test", "127.0.0.1")
    refused, followed = scripted.all_jobs(scripted.run(*commands, agent=capsule, cwd=mur.project)["run_id"])
    assert refused["denied_hosts"] == [f"two.test:{site.port}"]
    assert followed["state"] == "done"
    ends = [request["headers"]["Host"] for request in site.requests if request["line"].startswith("GET /end")]
    assert ends == [f"a.one.test:{site.port}"]


def test_a_client_that_ignores_the_proxy_has_no_network(mur, scripted, site):
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(("127.0.0.1", 0))
        datagrams.settimeout(20)
        direct = (
            f"echo $word >/dev/udp/127.0.0.1/{datagrams.getsockname()[1]}; : </dev/tcp/127.0.0.1/{site.port}"
        )
        listed = listing(mur, "127.0.0.1")
        assert scripted.job(f"word=listed; {direct}", agent=listed)["state"] == "failed"
        assert site.connections == 0
        assert scripted.job(f"word=open; {direct}")["state"] == "done"
        assert datagrams.recv(99) == b"open\n"
    interfaces = scripted.job("tail -n +2 /proc/net/route; grep -v ' lo$' /proc/net/ipv6_route", agent=listed)
    assert interfaces["output"] == ""
    through_proxy = scripted.job(fetch(f"http://127.0.0.1:{site.port}/"), agent=listed, cwd=mur.project)
    assert through_proxy["state"] == "done"


def test_offline_has_a_loopback_of_its_own(mur, scripted, site):
    own = f"{serve(site.port, 'own')} & {ask_until_answered(site.port)}"
    assert scripted.job(own, agent="offline", cwd=mur.project)["output"].startswith("own\n")
    assert scripted.job(ask(site.port), agent="offline")["state"] == "failed"
    assert site.connections == 0


def test_without_namespaces_a_list_stays_closed_and_says_so(mur, scripted, site):
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": "landlock"})
    job = scripted.job(
        fetch(f"http://127.0.0.1:{site.port}/"), agent=listing(mur, "127.0.0.1"), cwd=mur.project
    )
    assert job["state"] == "failed"
    assert site.connections == 0
    assert "W-SEC-003" in str(scripted.handle["warnings"])
    jobs = [{"description": "true"}]
    assert "E-CAP-003" in scripted.error("parallel_jobs", jobs=jobs, ports="private")
    sealed = scripted.error("parallel_jobs", jobs=jobs, agent=mur.shell(containment="sealed"))
    assert "E-CAP-003" in sealed
    assert "remove `sandbox` from `host`" in sealed


def test_eight_jobs_hold_one_port_at_once(mur, scripted):
    port = free_port()
    together = "until [ $(ls up.* | wc -l) = 8 ]; do sleep 0.05; done"
    tasks = [
        f"{serve(port, number)} & {ask_until_answered(port)}; touch up.{number}; {together}; {ask(port)}"
        for number in range(8)
    ]
    batch = scripted.run(*tasks, ports="private", cwd=mur.project)
    assert batch["counts"] == {"done": 8}
    for number in range(8):
        assert scripted.output(batch["run_id"], job=number).split()[:2] == [str(number)] * 2
    with socket.create_server(("127.0.0.1", port)):
        assert "Address already in use" in scripted.job(serve(port, "x"), cwd=mur.project)["output"]


def test_a_fleets_members_and_checks_have_private_ports(mur, model, scripted):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = taken.getsockname()
        listen = f'{sys.executable} -ISc "import socket; socket.create_server({address})" && echo listened'
        model.script(lambda asked: asked.last if asked.answered else call("bash", command=listen))
        member = mur.agent(capabilities={"shell": {"allow": ["bash"]}, "network": {"allow": ["*"]}})
        fleet = mur.fleet(members=[member], loop={"done_when": f"command:{listen}"})
        private = scripted.fleet(fleet, goal="g", cwd=mur.project, ports="private")
        assert private["state"] == "done"
        assert "listened" in model.requests[-1].last
        shared = scripted.fleet(fleet, goal="g", cwd=mur.project)
        assert shared["state"] != "done"
        assert "Address already in use" in model.requests[-1].last


def test_private_ports_keep_the_capsules_network_and_not_the_hosts_loopback(mur, scripted, site):
    command, options = fetch(f"http://one.test:{site.port}/"), {"ports": "private", "cwd": mur.project}
    assert f"127.0.0.1:{site.port}" in scripted.job(command, **options)["denied_hosts"]
    assert scripted.job(ask(site.port), **options)["state"] == "failed"
    assert scripted.job("env | grep -i _proxy", agent="offline", **options)["state"] == "failed"
    assert site.connections == 0
    assert scripted.job(command, agent=listing(mur, "*", "127.0.0.1"), **options)["state"] == "done"


def test_a_service_is_shared_with_its_followers_and_published(mur, scripted, site):
    port, gate = free_port(), Gate(mur.project)
    # The follower is offline, so it must not get the service's network by way of their one loopback.
    borrowed = f"http_proxy=$(cat proxy) {fetch(f'http://one.test:{site.port}/')} &>/dev/null || echo closed"
    service = f"echo $http_proxy >proxy; {fetch(f'http://one.test:{site.port}/')}; {serve(port, 'served')}"
    run_id = scripted.start(
        {
            "name": "web",
            "description": service,
            "agent": listing(mur, "one.test", "127.0.0.1"),
            "ready": f"port:{port}",
        },
        {"description": f"{ask(port)}; {borrowed}; {gate.command}", "agent": "offline", "after": ["web"]},
        {"description": f"until [ -e asked ]; do sleep 0.05; done; {ask(port)}"},
        ports="private",
        cwd=mur.project,
    )
    with gate.reached():
        published = urlsplit(until(lambda: scripted.all_jobs(run_id)[0].get("url")))
        assert published.hostname == "127.0.0.1"
        with dial(published.port) as client:
            assert read_all(client) == b"served\n"
        (mur.project / "asked").touch()
        until(lambda: scripted.all_jobs(run_id)[2]["state"] == "failed")
    scripted.wait(run_id)
    assert scripted.output(run_id, job=1) == "served\nclosed\n"
    assert site.connections == 1
    with socket.socket() as client:
        assert client.connect_ex(("127.0.0.1", published.port))


def test_a_sealed_job_has_only_its_programs_folders_and_grants(mur, scripted, site):
    for name in ("granted", "other"):
        (mur.folder / name).mkdir()
        (mur.folder / name / "file").write_text(name)
    paths = ["/etc/shadow", "/var/lib", "/etc/fstab", mur.folder / "other", mur.folder / "granted/file"]
    look = f"for path in {' '.join(map(str, paths))}; do [ -e $path ] && echo $path; done; echo x >made"
    grants = {"read": [str(mur.folder / "granted")]}
    capsule = listing(mur, "one.test", "127.0.0.1", containment="sealed", filesystem=grants)
    sealed = scripted.job(
        f"{look}; python3 -IS fetch.py http://one.test:{site.port}/ >page", agent=capsule, cwd=mur.project
    )
    assert sealed["output"].split() == [str(paths[-1])]
    assert (mur.project / "made").read_text() == "x\n"
    assert json.loads((mur.project / "page").read_text())["line"] == "GET / HTTP/1.1"
    assert trace(sealed, "session_start")[0]["containment_achieved"] == "sealed"
    scoped = scripted.job(look, cwd=mur.project)
    assert scoped["output"].split() == list(map(str, paths))
    assert trace(scoped, "session_start")[0]["containment_achieved"] == "scoped"


@pytest.mark.anyio
async def test_a_narrowed_sandbox_has_the_hosts_that_both_lists_grant(mur, site, names, monkeypatch):
    def grants(*allow):
        return {"network": {"allow": [*allow, "127.0.0.1"]}}

    async def answers(sandbox):
        request = f"GET http://$name:{site.port}/ HTTP/1.0\\r\\n\\r\\n"
        one = f'exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf "{request}" >&3; read -r _ code _ <&3'
        return (await run(sandbox, f"for name in one.test a.one.test two.test; do {one}; echo $code; done"))[
            1
        ]

    names.install(monkeypatch)
    async with sandboxes(mur, "namespaces") as made, made.open(grants("one.test", "*.one.test")) as outer:
        inner = outer.narrowed(Capabilities.model_validate(grants("a.one.test", "two.test")))
        assert await answers(outer) == "200\n200\n403\n"
        assert await answers(inner) == "403\n200\n403\n"
    assert outer.aftermath.denied_hosts == (f"two.test:{site.port}", f"one.test:{site.port}")
