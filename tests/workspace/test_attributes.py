"""Owners, set-id bits and extended attributes, in a job's changes and in a merge."""

import os
import shlex
import struct
import sys

import pytest

from tests.support.projects import apply, done, tree, undo, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Python reads extended attributes on Linux")

# As `setfacl -m mask::rw` leaves a file of mode 644: a version, then each entry's tag, rights and id.
ENTRIES = [(1, 6, -1), (4, 4, -1), (16, 6, -1), (32, 4, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)


def python(code):
    return shlex.join([sys.executable, "-Sc", f"import os; {code}"])


def labels(path):
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


def whole(project):
    places = {name: project / name for name in (".", *tree(project))}
    metadata = {name: (oct(at.stat().st_mode), at.stat()[4:6], labels(at)) for name, at in places.items()}
    return tree(project), metadata


def labelled_project(mur):
    project = write(mur.project, {"d/f": "1\n", "run": "1\n", "privileged": "1\n"})
    (project / "run").chmod(0o755)
    (project / "privileged").chmod(0o4755)
    for name in (".", "d", "run"):
        os.setxattr(project / name, "user.label", b"mine")
    return project


CHANGES = {
    "set-id": ("chmod u+s run; chmod u-s privileged", "2 files changed"),
    "folders' bits": ("chmod g+s,+t . d", "2 folders changed"),
    "an edit that clears set-id": ("echo 2 > new; chmod 755 new; mv new privileged", "1 file changed"),
    "added": (python("[os.setxattr(p, 'user.job', b'1') for p in ('.', 'd', 'd/f')]"), "1 file changed"),
    "removed": (python("[os.removexattr(p, 'user.label') for p in ('.', 'd', 'run')]"), "1 file changed"),
    "inherited access": (
        python(
            f"os.setxattr('d', 'system.posix_acl_default', {ACL}); "
            f"os.setxattr('d/f', 'system.posix_acl_access', {ACL})"
        ),
        "1 file changed",
    ),
}


def test_a_change_of_bits_or_attributes_is_shown_undone_and_redone(either_server, mur):
    project = labelled_project(mur)
    before = whole(project)
    for name, (command, diffstat) in CHANGES.items():
        job = done(either_server, command, project, "none")
        assert job.get("diffstat", "").startswith(diffstat), name
        after = whole(project)
        undo(either_server, job)
        assert whole(project) == before, name
        assert not undo(either_server, job).get("files"), name
        apply(either_server, job)
        assert whole(project) == after, name
        undo(either_server, job)


@pytest.mark.needs("root")  # to give the test's file to another user
def test_a_change_of_owner_is_shown_and_undone(either_server, mur):
    project = labelled_project(mur)
    os.chown(project / "d/f", 1234, 1234)
    before = whole(project)
    job = done(either_server, "cp d/f d/g; mv -f d/g d/f", project, "none")
    assert (job["diffstat"], (project / "d/f").stat().st_uid) == ("1 file changed", 0)
    undo(either_server, job)
    assert whole(project) == before


def test_attributes_that_the_user_changed_since_stay(server, mur):
    project = labelled_project(mur)
    job = done(server, python("[os.setxattr('run', f'user.{n}', b'job') for n in 'ab']"), project, "none")
    for name in ("user.b", "user.c"):
        os.setxattr(project / "run", name, b"later")
    undo(server, job)
    assert labels(project / "run") == {"user.label": b"mine", "user.b": b"later", "user.c": b"later"}


def test_set_id_bits_stand_only_on_the_content_that_had_them(server, mur):
    project = labelled_project(mur)
    privileged = write(project, {"privileged": "1\n2\n3\n4\n5\n"}) / "privileged"
    privileged.chmod(0o4755)
    first, last = (done(server, f"sed -i s/{line}/job/ privileged", project, "copy") for line in (1, 5))
    modes = []
    for merge, job in ((apply, first), (undo, first), (apply, first), (apply, last), (undo, first)):
        merge(server, job)
        modes.append(privileged.stat().st_mode & 0o7777)
    assert privileged.read_text() == "1\n2\n3\n4\njob\n"
    assert modes == [0o755, 0o4755, 0o755, 0o755, 0o755]
    privileged.chmod(0o4750)
    apply(server, done(server, "chmod o+x privileged", project, "copy"))
    assert privileged.stat().st_mode & 0o7777 == 0o751
