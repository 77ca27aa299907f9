"""Command lines from a developer's day, each of which must succeed in a plain shell and as a job."""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import NamedTuple

PYTHON = shlex.quote(sys.executable)
POSTGRES = max(map(str, Path("/usr/lib/postgresql").glob("*/bin")), default="/usr/bin")


class Line(NamedTuple):
    command: str
    # False for those that the guest lacks a program for, or would take minutes over.
    in_guest: bool = True
    # Under Landlock it fails, and the advice holds these words.
    landlock_advice: str | None = None
    # The program itself refuses to run as root.
    as_root: bool = True


def python(code):
    return f"{PYTHON} -c {shlex.quote(code)}"


def slow(command, **options):
    return Line(command, in_guest=False, **options)


NO_MOUNTS, NO_PTYS = "mur-mcp doctor", "/dev/ptmx"
LINES = {
    # Looking around
    "ls": Line("ls / ~ ..", landlock_advice=NO_MOUNTS),
    "ls home": Line("ls ~ | grep -x notes"),
    "find": Line("find . -name '*.c' | xargs grep -l main"),
    "whoami": Line('test "$(whoami)" = "$EXPECTED_USER" && id && getent passwd "$(id -u)"'),
    "system": Line(
        "uname -a && nproc && df -h . && grep -q MemTotal /proc/meminfo && getent hosts localhost"
    ),
    "own process": Line("cat /proc/self/status /proc/$$/cmdline && ls /proc/self/fd"),
    # By id, since the child is called bash until it has started sleep.
    "ps": slow("sleep 30 & ps -p $! && pgrep -P $$ | grep -x $! && kill $!"),
    # Files
    "tmp file": Line("f=/tmp/$UNIQUE && echo x > $f && mv $f . && cat $UNIQUE", landlock_advice=NO_MOUNTS),
    "var tmp": Line("d=/var/tmp/$UNIQUE && mkdir $d && cp a.c $d && rm -r $d", landlock_advice=NO_MOUNTS),
    "mktemp": Line("d=$(mktemp -d) && cp -a . $d && diff -r . $d && rm -r $d"),
    "home files": Line("mkdir -p ~/.cache/$UNIQUE ~/.config/$UNIQUE && echo x > ~/.$UNIQUE"),
    "shared memory": Line("echo x > /dev/shm/$UNIQUE && rm /dev/shm/$UNIQUE"),
    "tar of another owner": Line("tar xf theirs.tar && test -f theirs/f"),
    "archives": Line("tar czf a.tgz a.c && gzip -t a.tgz && sha256sum a.tgz"),
    "links and modes": Line("ln a.c hard && ln -s a.c soft && chmod +x a.c && touch -d yesterday a.c"),
    "edit in place": Line("sed -i s/works/worked/ a.c && mkdir -p x/y && mv a.c x/y && mv x z"),
    "locks and fifos": Line("mkfifo p && { echo x > p & flock lock cat p; }"),
    "devices": Line("head -c 9 /dev/urandom > /dev/null && echo x | tee /dev/stderr | cat /dev/stdin"),
    # The shell
    "substitution": Line('diff <(sort a.c) <(sort <<< "$(cat a.c)")'),
    "signals": Line("sleep 30 & kill $! ; wait; timeout 0.1 sleep 30; test $? = 124"),
    "open files": Line("ulimit -n 4096"),
    "nice and parallel": Line("seq 8 | nice xargs -P4 -n1 setsid -w true"),
    "login shell": Line("bash -lc true"),
    # Terminals
    "openpty": Line(python("import pty; pty.openpty()"), landlock_advice=NO_PTYS),
    "script": Line("script -qec tty /dev/null", landlock_advice=NO_PTYS),
    "pexpect": slow(python("import pexpect; pexpect.spawn('echo hi').expect('hi')"), landlock_advice=NO_PTYS),
    "tmux": slow(
        "t() { tmux -L $UNIQUE \"$@\"; }; t new -d 'sleep 30' && t ls && t kill-server",
        landlock_advice=NO_PTYS,
    ),
    # Namespaces and debuggers
    "user namespace": Line("unshare -Un true"),
    "nested namespace": Line("unshare -Urm mount -t tmpfs none /mnt", landlock_advice=NO_MOUNTS),
    "bubblewrap": slow("bwrap --ro-bind / / --dev /dev --unshare-pid true", landlock_advice=NO_MOUNTS),
    "strace": slow("strace -f -o trace.txt ls"),
    # Python
    "pytest": slow(f"{PYTHON} -m pytest -q test_socket.py"),
    "venv": slow(f"{PYTHON} -m venv --without-pip v && v/bin/python -c 1"),
    "pip --user": slow(
        "python3 -m pip install --user --no-index --break-system-packages tiny-1-py3-none-any.whl && "
        "python3 -c 'import tiny, installed_before'"
    ),
    "multiprocessing": slow(f"{PYTHON} pool.py"),
    "http server": slow(f"{PYTHON} serve.py"),
    "sqlite": Line(python("import sqlite3; sqlite3.connect('a.db').execute('pragma journal_mode=wal')")),
    # Other toolchains
    "make": slow("make a && ./a"),
    "sanitizer": slow("gcc -fsanitize=undefined a.c && ./a.out"),
    "npm": slow("npm test && npm pack && npm install --no-audit ./tiny-1.0.0.tgz"),
    "npm mirror": slow("npm config get registry | grep mirror.example"),
    "java": slow("javac M.java && java M"),
    "cargo": slow("cargo init -q --vcs none --name a && cargo run -q --offline"),
    "perl": Line("perl -MFile::Temp=tempfile -e 'tempfile(UNLINK => 1)'"),
    # Git
    "git": slow("git init -q && git add . && git commit -qm a && git gc -q && git clone -q . $(mktemp -d)"),
    "git ignore": slow("git init -q && git check-ignore a.swp"),
    "git over ssh": slow(
        'GIT_SSH_COMMAND="ssh -i ~/.ssh/key -o UserKnownHostsFile=/dev/null -o StrictHostKeyChecking=no" '
        "git clone $REMOTE clone"
    ),
    # Servers and browsers
    "postgres": slow(
        f"PATH={POSTGRES}:$PATH; s=$(mktemp -d); initdb -N db && "
        "pg_ctl -w -D db -l log -o \"-k $s -h ''\" start && psql -h $s postgres -c 'select 1' && "
        "pg_ctl -D db stop",
        as_root=False,
    ),
    "playwright": slow(f"{PYTHON} browse.py"),
    "chromium's own sandbox": slow(
        "chromium --headless --disable-gpu --disable-background-networking --disable-component-update "
        "--host-resolver-rules='MAP * ~NOTFOUND' --user-data-dir=$(mktemp -d) "
        "--dump-dom 'data:text/html,shown' | grep shown",
        landlock_advice="[/proc]",
        as_root=False,
    ),
}

FILES = {
    "a.c": '#include <stdio.h>\nint main() { puts("it works"); }\n',
    "M.java": "class M { public static void main(String[] a) throws Exception { "
    'java.io.File.createTempFile("abc", null).delete(); } }',
    "package.json": '{"name": "tiny", "version": "1.0.0", "scripts": {"test": "node a.js"}}',
    "a.js": "new WebAssembly.Memory({initial: 1}); "
    "WebAssembly.compile(Buffer.from('0061736d01000000', 'hex'))",
    "test_socket.py": """
import socket
def test_a_socket_fits_in_tmp_path(tmp_path):
    socket.socket(socket.AF_UNIX).bind(str(tmp_path / "s"))
""",
    "pool.py": """
import multiprocessing
if __name__ == "__main__":
    for method in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context(method)
        with context.Pool(2) as pool, context.Manager() as manager:
            assert manager.list(pool.map(abs, [-1]))[0] == 1
""",
    "serve.py": """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
assert b"main" in urllib.request.urlopen(f"http://localhost:{server.server_port}/a.c").read()
""",
    "browse.py": """
import shutil
from playwright.sync_api import sync_playwright
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
    )
    page = browser.new_page()
    page.set_content("<p>shown")
    assert page.inner_text("p") == "shown"
""",
}
HOME_FILES = {
    "notes": "milk",
    ".npmrc": "registry=http://mirror.example/\noffline=true\n",
    ".gitconfig": "[user]\nname = A\nemail = a@example.invalid\n",
    ".config/git/ignore": "*.swp\n",
    ".local/lib/python3.{minor}/site-packages/installed_before.py": "",
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def make_home(home):
    minor = subprocess.check_output(["python3", "-Sc", "import sys; print(sys.version_info[1])"], text=True)
    write_files(home, {name.format(minor=minor.strip()): text for name, text in HOME_FILES.items()})
    return home


def make_project(folder):
    write_files(folder, FILES)
    with tarfile.open(folder / "theirs.tar", "w") as archive:
        entry = tarfile.TarInfo("theirs/f")
        entry.uid = entry.gid = 4321
        archive.addfile(entry, io.BytesIO())
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    return folder


def toolchain_variables():
    """What keeps this account's toolchains working under a made-up home folder."""
    homes = {"PYENV_ROOT": ".pyenv", "RUSTUP_HOME": ".rustup"}
    return {name: os.environ.get(name, str(Path.home() / folder)) for name, folder in homes.items()}


def prepared(line, **variables):
    """Its command, after the variables that it may use."""
    variables |= {"UNIQUE": f"w{os.urandom(4).hex()}", "EXPECTED_USER": subprocess.getoutput("whoami")}
    return "".join(f"{name}={shlex.quote(value)}; " for name, value in variables.items()) + line.command


def in_a_plain_shell(command, folder, env):
    bash = [shutil.which("bash"), "-c", command]
    return subprocess.run(bash, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def check_job(line, backend, job):
    if backend == "landlock" and line.landlock_advice:
        assert job["state"] == "failed", "it works now: take it off the list in docs/security.md"
        assert line.landlock_advice in job.get("advice", ""), job["output"]
    else:
        assert job["state"] == "done", job["output"]
