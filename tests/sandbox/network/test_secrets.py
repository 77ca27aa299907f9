"""`capabilities.secrets` in real jobs, through an MCP client. The service is on loopback, behind TLS."""

import json

import pytest

from tests.support.mur import Gate, files_holding, free_port
from tests.support.network import Site, certificate

pytestmark = pytest.mark.needs("sandbox")

CANARY = "canary-5f0c2e7d9b1a4c63"
CALL = 'curl -sS -H "Authorization: Bearer $ACME_KEY" $ACME_URL/things'
# Everything that a job can find in its variables and in those of any process.
SEARCH = "env; cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n' | grep canary"


@pytest.fixture
def service(mur, names, monkeypatch):
    names.install(monkeypatch)
    context, trusted = certificate(mur.folder, "one.test")
    mur.env |= {"SSL_CERT_FILE": str(trusted), "ACME_KEY": CANARY}
    return Site(mur.stack, tls=context)


def entry(service, **more):
    return {"env": "ACME_KEY", "url": f"https://one.test:{service.port}/v1", "url_env": "ACME_URL", **more}


def keyed(mur, service, *allow, **more):
    return mur.shell("keyed", network={"allow": list(allow)}, **{"secrets": [entry(service)]} | more)


def on(mur, sandbox):
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": sandbox})


@pytest.mark.parametrize(
    ("sandbox", "allow", "options"),
    [
        ("namespaces", ["*"], {}),
        ("namespaces", [], {}),
        ("namespaces", ["127.0.0.1:1"], {}),
        ("namespaces", ["*"], {"ports": "private"}),
        ("landlock", ["*"], {}),
    ],
)
def test_a_job_uses_a_secret_and_cannot_read_it(mur, service, sandbox, allow, options):
    on(mur, sandbox)
    # Nothing listens there, so a client that asked the user's proxy for the gateway would fail.
    server = mur.serve(env={"http_proxy": f"http://127.0.0.1:{free_port()}"})
    capsule = keyed(mur, service, *allow, env={"allow": ["ACME_KEY"]})
    command = (
        f"{CALL} >reply; {CALL} --proxytunnel >tunnelled; echo $ACME_KEY >given; ({SEARCH}) >found; cat reply"
    )
    job = server.job(command, agent=capsule, cwd=mur.project, **options)
    assert job["state"] == "done", job
    assert [(request["line"], request["headers"]["Authorization"]) for request in service.requests] == [
        ("GET /v1/things HTTP/1.1", f"Bearer {CANARY}")
    ] * 2
    given = (mur.project / "given").read_text().strip()
    assert json.loads((mur.project / "reply").read_text())["headers"]["Authorization"] == f"Bearer {given}"
    assert f"ACME_KEY={given}" in (mur.project / "found").read_text()
    assert files_holding(mur.folder, CANARY) == []
    assert "denied_hosts" not in job


@pytest.mark.parametrize("sandbox", ["namespaces", "landlock"])
def test_a_stand_in_works_for_its_own_job_alone_and_dies_with_it(mur, service, sandbox):
    on(mur, sandbox)
    server, capsule, gate = mur.serve(), keyed(mur, service, "*"), Gate(mur.project)
    first = server.start(f"env | grep ACME_ >theirs; {gate.command}; {CALL}", agent=capsule, cwd=mur.project)
    with gate.reached():
        assert "another job's" in server.job(f". ./theirs; {CALL}", cwd=mur.project)["output"]
        assert service.requests == []
        server.job(f". <(grep KEY theirs); {CALL}", agent=capsule, cwd=mur.project)
    assert server.wait(first)["state"] == "done"
    assert [CANARY in request["headers"]["Authorization"] for request in service.requests] == [False, True]
    assert server.job(f". ./theirs; {CALL}", agent=capsule, cwd=mur.project)["exit_code"] == 7


def test_a_secret_from_a_file_is_closed_and_two_may_share_an_address(mur, service):
    (file := mur.project / "key").write_text(f"\ufeff{CANARY}\r\n")
    secrets = [
        entry(service, secret=f"file:{file}"),
        entry(service, env="ACME_ID", secret="cmd:echo its-own-id"),
    ]
    server = mur.serve()
    job = server.job(
        f'cat key; {CALL} -H "Id: $ACME_ID"', agent=keyed(mur, service, secrets=secrets), cwd=mur.project
    )
    assert CANARY not in job["output"]
    assert service.requests[0]["headers"]["Authorization"] == f"Bearer {CANARY}"
    assert service.requests[0]["headers"]["Id"] == "its-own-id"
    assert CANARY in server.job("cat key", cwd=mur.project)["output"]


def test_what_cannot_work_is_refused_before_the_job_starts(mur, service):
    def refusal(*secrets):
        capsule = keyed(mur, service, secrets=list(secrets))
        return server.error("parallel_jobs", jobs=[{"description": "true"}], agent=capsule)

    server = mur.serve()
    assert "'ACME_OTHER' is not set" in refusal(entry(service, env="ACME_OTHER"))
    assert "must be https" in refusal(entry(service, url="http://one.test"))
    assert "no login" in refusal(entry(service, url="https://me:word@one.test"))
    assert "url_env" in refusal({"env": "ACME_KEY", "url": "https://one.test"})
    assert "ACME_URL is given two values" in refusal(
        entry(service), entry(service, env="B", url="https://two.test")
    )
    written = refusal(entry(service, secret=CANARY))
    assert ("where the secret is kept" in written, CANARY in written) == (True, False)
    on(mur, "landlock")
    assert "E-CAP-003" in refusal(entry(service))
