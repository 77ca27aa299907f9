"""What Landlock does not see: files' metadata, priorities, and Unix sockets on older kernels."""

import json
import os
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.needs("files")

# As on Ubuntu 24.04.
OLDER_LANDLOCK = """
import mur_mcp.sandbox.landlock_rules as rules
older = min(rules.abi(), 6)
rules.abi = lambda: older
import mur_mcp.__main__
"""
ATTEMPTS = """
import json, os, socket, sys, threading
def works(action):
    try:
        action()
    except OSError:
        return False
    return True
def connect(address, family=socket.AF_UNIX):
    socket.socket(family).connect(address)
def own(address, family=socket.AF_UNIX):
    with socket.socket(family) as listener:
        listener.bind(address)
        listener.listen()
        connect(listener.getsockname(), family)
def changes(path):
    return [works(action) for action in (
        lambda: os.chmod(path, 0o640),
        lambda: os.chown(path, os.getuid(), -1),
        lambda: os.utime(path, ns=(1, 2_000_000_003)),
        lambda: os.setxattr(path, "user.a", b"b"),
        lambda: os.setxattr(path, "user.c", b"") or os.removexattr(path, "user.c"),
    )]
"""


def outcome(server, mur, expression, **options):
    (mur.project / "try.py").write_text(f"{ATTEMPTS}print(json.dumps({expression}))")
    return json.loads(server.job(f"{sys.executable} -IS try.py", cwd=mur.project, **options)["output"])


def test_metadata_changes_only_where_the_job_may_write(mur):
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": "landlock"})
    (outside := mur.folder / "outside").mkdir()
    for folder in (outside, mur.project):
        (folder / "f").touch(0o600)
    (mur.project / "link").symlink_to(outside / "f")
    before = (outside / "f").stat()
    server, reader = mur.serve(), mur.shell(filesystem={"read": [str(outside)]})
    ways = f"'{outside}/f', 'link', '../outside/f', (d := os.open('link', 0)), f'/proc/self/fd/{{d}}'"
    assert outcome(server, mur, f"list(map(changes, ({ways})))", agent=reader) == [[False] * 5] * 5
    assert (outside / "f").stat() == before
    ways = "'f', os.path.abspath('f'), (d := os.open('f', 0)), f'/proc/self/fd/{d}'"
    assert outcome(server, mur, f"list(map(changes, ({ways})))") == [[True] * 5] * 4
    changed = (mur.project / "f").stat()
    assert (changed.st_mode & 0o777, changed.st_mtime_ns) == (0o640, 2_000_000_003)
    assert os.getxattr(mur.project / "f", "user.a") == b"b"
    writer = mur.shell("writer", filesystem={"write": [str(outside)]})
    assert outcome(server, mur, "changes('link')", agent=writer) == [True] * 5
    everyday = (
        "touch -h -d @5 link && cp -a f link $TMPDIR && tar c f | tar xC $TMPDIR && touch /dev/null && "
        "nice -n 1 true && ! chown 12345 f 2>&- && ! chmod 644 none 2>&- && stat -c %Y link $TMPDIR/link"
    )
    assert server.job(everyday, cwd=mur.project)["output"] == "5\n5\n"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        lowering = f"[works(lambda: os.setpriority(0, pid, 19)) for pid in ({other.pid}, os.getpid())]"
        assert outcome(server, mur, lowering) == [False, True]


def test_below_abi_9_a_job_reaches_its_own_sockets_alone(mur):
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": "landlock"})
    server = mur.serve_process(program=[sys.executable, "-c", OLDER_LANDLOCK])
    path, abstract = str(mur.folder / "s"), f"\0{os.urandom(8).hex()}"
    (mur.project / "link").symlink_to(path)
    with socket.create_server(path, family=socket.AF_UNIX), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(abstract)
        listener.listen()
        hosts = f"[works(lambda: connect(address)) for address in {(path, 'link', abstract)!r}]"
        assert outcome(server, mur, hosts) == [False] * 3
        assert outcome(server, mur, hosts, agent=mur.shell(network={"unix_sockets": True})) == [True] * 3
    own = "('here',), (os.environ['TMPDIR'] + '/s',), ('\\0own%d' % os.getpid(),), (('127.0.0.1', 0), 2)"
    assert outcome(server, mur, f"[works(lambda: own(*each)) for each in ({own})]") == [True] * 4
    pairs = (
        "[works(lambda: socket.socketpair(type=kind)) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)]"
    )
    assert outcome(server, mur, pairs) == [True, False]
