"""Real tools fetch over TLS through the proxy, from a registry on loopback that the test lays out."""

import base64
import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
import zipfile
from functools import partialmethod
from http.server import SimpleHTTPRequestHandler

import pytest

from tests.support.network import Names, Site, certificate

pytestmark = [pytest.mark.interop, pytest.mark.needs("sandbox")]

# The user's own settings name a proxy that the job cannot reach. Ours must win.
STALE = "http://127.0.0.1:9"
SETTINGS = {
    ".gitconfig": f"[http]\nproxy = {STALE}\n",
    ".npmrc": f"proxy={STALE}\nhttps-proxy={STALE}\nupdate-notifier=false\n",
    ".config/pip/pip.conf": f"[global]\nproxy = {STALE}\n",
    ".cargo/config.toml": f'[http]\nproxy = "{STALE}"\n[net]\nretry = 0\n',
}
JAVA = """
import java.net.*; import java.net.http.*;
class Fetch { public static void main(String[] url) throws Exception {
    new URL(url[0]).openStream().close();
    var request = HttpRequest.newBuilder(URI.create(url[0])).build();
    System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
} }
"""
TRUST_JAVA = "keytool -importcert -noprompt -file tls.pem -keystore trust -storepass changeit"
TOOLS = {
    "curl": "curl -sSf $URL/page",
    "git": "git clone -q $URL/repository.git && cat repository/page",
    "pip": f"{sys.executable} -m pip install -q --retries 0 --disable-pip-version-check --target . "
    f"-i $URL/simple thing && {sys.executable} -m thing",
    "npm": "npm init -y >/dev/null && npm install --no-audit --no-update-notifier --fetch-retries 0 "
    "--cafile tls.pem --registry $URL/npm thing && node -e 'require(\"thing\")'",
    "cargo": "export CARGO_REGISTRIES_OURS_INDEX=sparse+$URL/crates/; cargo init -q --name a "
    '&& echo \'thing = { version = "1", registry = "ours" }\' >>Cargo.toml '
    "&& echo 'fn main() { thing::say() }' >src/main.rs && cargo run -q",
    "java": f"{TRUST_JAVA} && java -Djavax.net.ssl.trustStore=trust "
    "-Djavax.net.ssl.trustStorePassword=changeit Fetch.java $URL/page",
}


def tarball(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            (entry := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def wheel():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("thing.py", "print('it works')")
        archive.writestr("thing-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: thing\nVersion: 1\n")
        archive.writestr("thing-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("thing-1.dist-info/RECORD", "")
    return packed.getvalue()


def registry_files(url):
    about = {"name": "thing", "version": "1.0.0"}
    package = tarball(
        {"package/package.json": json.dumps(about), "package/index.js": "console.log('it works')"}
    )
    integrity = f"sha512-{base64.b64encode(hashlib.sha512(package).digest()).decode()}"
    version = about | {"dist": {"tarball": f"{url}/thing.tgz", "integrity": integrity}}
    crate = tarball(
        {
            "thing-1.0.0/Cargo.toml": '[package]\nname = "thing"\nversion = "1.0.0"\nedition = "2021"\n',
            "thing-1.0.0/src/lib.rs": 'pub fn say() { println!("it works") }',
        }
    )
    listed = {"name": "thing", "vers": "1.0.0", "deps": [], "features": {}}
    return {
        "page": "it works",
        "simple/thing/index.html": '<a href="/thing-1-py3-none-any.whl">thing</a>',
        "thing-1-py3-none-any.whl": wheel(),
        "npm/thing": json.dumps(about | {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}),
        "thing.tgz": package,
        "crates/config.json": json.dumps({"dl": f"{url}/crates/files"}),
        "crates/th/in/thing": json.dumps(listed | {"cksum": hashlib.sha256(crate).hexdigest()}),
        "crates/files/thing/1.0.0/download": crate,
    }


def place(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


class Files(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("scheme", ["https", "http"])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_reaches_a_listed_host_and_no_other(mur, monkeypatch, tool, scheme):
    if tool != "pip" and not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    served, user = mur.folder / "served", mur.folder / "user"
    mur.repository({"page": "it works"})
    mur.git("clone", "-q", "--bare", ".", served / "repository.git")
    mur.git("-C", served / "repository.git", "update-server-info")
    place(work := mur.folder / "work", {"Fetch.java": JAVA})
    context, trusted = certificate(work, "registry.test")

    class Served(Files):
        __init__ = partialmethod(Files.__init__, directory=served)

    site = Site(mur.stack, Served, tls=context if scheme == "https" else None)
    where = f"registry.test:{site.port}"
    place(served, registry_files(f"{scheme}://{where}"))
    place(user, SETTINGS)
    Names({"registry.test": "127.0.0.1"}).install(monkeypatch)
    trust = "CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT CARGO_HTTP_CAINFO"
    toolchains = {"PYENV_ROOT": ".pyenv", "RUSTUP_HOME": ".rustup"}
    server = mur.serve(
        env={"HOME": str(user), "PIP_TRUSTED_HOST": where if scheme == "http" else ""}
        | dict.fromkeys(trust.split(), str(trusted))
        | {name: os.environ.get(name) or f"{mur.env['HOME']}/{path}" for name, path in toolchains.items()}
    )
    command = f"URL={scheme}://{where}; {TOOLS[tool]}"

    shutil.copytree(work, other := mur.folder / "other")
    refused = server.job(command, agent=mur.shell(network={"allow": ["other.test"]}), cwd=other)
    assert refused["state"] == "failed"
    assert refused["denied_hosts"] == [where], refused["output"]
    assert site.connections == 0
    granted = mur.shell(network={"allow": [where, f"127.0.0.1:{site.port}"]})
    job = server.job(command, agent=granted, cwd=work)
    assert job["state"] == "done", job["output"]
    assert "it works" in job["output"]


def test_tools_still_reach_the_jobs_own_loopback(mur, monkeypatch):
    Names({}).install(monkeypatch)
    place(mur.project, registry_files("http://localhost:8000"))
    start = f"{sys.executable} -m http.server -b 127.0.0.1 8000 &>/dev/null &"
    wait = "until curl -so /dev/null localhost:8000; do sleep 0.1; done"
    command = f"URL=http://localhost:8000; {start} {wait}; {TOOLS['pip']} && {TOOLS['npm']}"
    job = mur.serve().job(command, agent=mur.shell(network={"allow": ["other.test"]}), cwd=mur.project)
    assert job["state"] == "done", job["output"]
    assert "denied_hosts" not in job
