"""Confinement does not break ordinary work under the bundled `shell`."""

import shlex
import shutil
import sys

import pytest

pytestmark = pytest.mark.interop

PYTHON = shlex.quote(sys.executable)
PROCESSES = """
import multiprocessing
if __name__ == "__main__":
    for method in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context(method)
        with context.Pool(2) as pool, context.Manager() as manager:
            assert manager.list(pool.map(abs, [-1]))[0] == 1
    print("it works")
"""
LOOPBACK = """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(urllib.request.urlopen(f"http://localhost:{server.server_port}/page").read().decode())
"""
WASM = (
    "new WebAssembly.Memory({initial: 1}); WebAssembly.compile(Buffer.from('0061736d01000000', "
    "'hex')).then(() => console.log('it works'))"
)
JAVA = (
    'class M { public static void main(String[] a) throws Exception { java.io.File.createTempFile("abc", '
    'null); System.out.println("it works"); } }'
)
WORK = {
    "pytest": ([], f"{PYTHON} -m pytest -s", {"test_a.py": "def test(tmp_path): print('it works')"}),
    "venv": (["python3"], "python3 -m venv --without-pip v && v/bin/python -c 'print(\"it works\")'", {}),
    "multiprocessing": ([], f"{PYTHON} a.py", {"a.py": PROCESSES}),
    "loopback": ([], f"{PYTHON} a.py", {"a.py": LOOPBACK, "page": "it works"}),
    "npm": (["npm"], "npm test", {"package.json": '{"scripts": {"test": "node a.js"}}', "a.js": WASM}),
    "make": (
        ["make", "gcc"],
        "make a && ./a",
        {"a.c": '#include <stdio.h>\nint main() { puts("it works"); }'},
    ),
    "java": (["javac"], "javac M.java && java M", {"M.java": JAVA}),
    "cargo": (
        ["cargo"],
        "cargo init -q --name a && sed -i.bak 's/Hello, world/it works/' src/main.rs && cargo run -q",
        {},
    ),
}


@pytest.mark.parametrize("name", WORK)
def test_a_toolchain_works_in_a_callers_folder(server, mur, name):
    programs, command, files = WORK[name]
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is not installed")
    for file, text in files.items():
        (mur.project / file).write_text(text)
    job = server.job(command, cwd=mur.project)
    assert job["state"] == "done" and "it works" in job["output"], job["output"]


def test_git_commits_as_the_user_and_caches_last(mur):
    (user := mur.folder / "user").mkdir()
    (user / ".gitconfig").write_text(
        '[user]\nname = "A \\"B\\" Ç"\nemail = a@example.invalid\n[github]\ntoken = hidden\n'
    )
    mur.repository({"a": "1"})
    server = mur.serve(env={"HOME": str(user)})
    job = server.job(
        "git commit -q --allow-empty -m x; git config -l; mkdir -p $npm_config_cache/kept", cwd=mur.project
    )
    assert (
        mur.git("log", "-1", "--format=%an %ae") == 'A "B" Ç a@example.invalid'
        and "hidden" not in job["output"]
    )
    assert server.job("ls $npm_config_cache")["output"] == "kept\n"
    assert server.job("ls $npm_config_cache", agent="offline")["state"] == "failed"
