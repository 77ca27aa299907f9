"""Linux's mount calls, for the fork server. A `tree` is a mount that is attached nowhere yet."""

import ctypes
import errno
import os
import stat
import struct

# A mount's flags: the kernel's attributes, whether its place is to be made, and whether it may be absent.
READ_ONLY, NO_DEVICES, NO_EXEC, CREATE, OPTIONAL = 1, 4, 8, 1 << 16, 1 << 17
# Where shared mounts wait to be cloned. No job has the host's ptys, so covering them hides nothing needed.
STAGE = "/dev/pts"
# Root's id in a job. As 0 it could make no user namespace, and programs would expect capabilities of it.
ROOT_ALIAS = 65532

# A path, then a file's content, a link's target or a folder's mode.
Entry = tuple[str, bytes | str | int]

_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _OPENAT2, _SETATTR = 428, 429, 430, 431, 432, 437, 442
_FSPICK, _CLOSE_RANGE = 433, 436
_HERE, _EMPTY_PATH, _RECURSIVE, _CLONE, _BY_DESCRIPTORS = -100, 0x1000, 0x8000, 1 | os.O_CLOEXEC, 0x44
_NO_SUID, _ATTRIBUTES, _DETACH = 2, 0xFFFF, 2
UNBINDABLE, PRIVATE, SLAVE = 1 << 17, 1 << 18, 1 << 19
_O_PATH, _NO_SYMLINKS, _RECONFIGURE = 0o10000000, 0x4, 7
_VOLATILE_MARK = ("work", "work/incompat", "work/incompat/volatile", "work/incompat/volatile/dirty")

libc = ctypes.CDLL(None, use_errno=True)
_syscall, _size = libc.syscall, ctypes.c_size_t


def checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), f"{what}: {os.strerror(number)}")
    return result


def close_all_but(*kept: int) -> None:
    """Spares the three streams too. In conda's and uv's Python, os.closerange closes each number in turn."""
    edges = [2, *sorted(kept), 1 << 31]
    for below, above in zip(edges, edges[1:], strict=False):  # noqa: RUF007 (itertools is a costly import)
        if above - below > 1:
            checked(_syscall(_CLOSE_RANGE, below + 1, above - 1, 0), "close_range")


def open_place(path: str, *, make: int = 0, link: bool = False) -> int:
    """Follows no link, since a job may have planted one. With `link`, `path` itself may be one.

    `make` is the type to create if it is absent.
    """
    how = struct.pack("3Q", _O_PATH | os.O_CLOEXEC | os.O_NOFOLLOW * link, 0, _NO_SYMLINKS)
    descriptor: int = _syscall(_OPENAT2, _HERE, os.fsencode(path), how, _size(24))
    if descriptor >= 0 or not make or ctypes.get_errno() != errno.ENOENT:
        return checked(descriptor, path)
    above, _, name = path.rpartition("/")
    folder = open_place(above or "/", make=stat.S_IFDIR)
    try:
        if make == stat.S_IFDIR:
            os.mkdir(name, os.fstat(folder).st_mode & 0o755, dir_fd=folder)
        else:
            os.mknod(name, dir_fd=folder)
    finally:
        os.close(folder)
    return open_place(path)


def restrict(tree: int, flags: int, *, recursive: bool = True, propagation: int = PRIVATE) -> None:
    """Once private, it no longer receives the host's later mounts, which would arrive writable."""
    wanted = struct.pack("4Q", flags & _ATTRIBUTES | _NO_SUID, 0, propagation, 0)
    checked(_syscall(_SETATTR, tree, b"", _EMPTY_PATH | _RECURSIVE * recursive, wanted, _size(32)), "setattr")


def clone(path: str, *, recursive: bool = True) -> int:
    place = open_place(path, link=True)
    try:
        return checked(_syscall(_OPEN_TREE, place, b"", _CLONE | _EMPTY_PATH | _RECURSIVE * recursive), path)
    finally:
        os.close(place)


def attach(tree: int, at: str, flags: int = 0) -> None:
    make = flags & CREATE and (stat.S_IFDIR if stat.S_ISDIR(os.fstat(tree).st_mode) else stat.S_IFREG)
    place = open_place(at, make=make)
    try:
        checked(_syscall(_MOVE_MOUNT, tree, b"", place, b"", _BY_DESCRIPTORS), at)
    finally:
        os.close(place)


def refresh(at: str) -> None:
    """Has an overlay forget the names that it has looked up, so that it sees what changed beneath it."""
    context = checked(_syscall(_FSPICK, _HERE, os.fsencode(at), 1), at)
    try:
        checked(_syscall(_FSCONFIG, context, _RECONFIGURE, None, None, 0), at)
    finally:
        os.close(context)


def detach(at: str) -> None:
    libc.umount2(os.fsencode(at), _DETACH)


def become_root(tree: int) -> None:
    attach(tree, STAGE)
    os.fchdir(tree)
    checked(libc.pivot_root(b".", b"."), "pivot_root")
    checked(libc.umount2(b".", _DETACH), "umount")


def new_filesystem(kind: str, *options: str) -> int:
    context = checked(_syscall(_FSOPEN, kind.encode(), 1), kind)
    try:
        for option in options:
            key, _, value = option.encode().partition(b"=")
            checked(_syscall(_FSCONFIG, context, int(bool(value)), key, value or None, 0), f"{kind} {option}")
        checked(_syscall(_FSCONFIG, context, 6, None, None, 0), f"mounting {kind}")
        return checked(_syscall(_FSMOUNT, context, 1, 0), f"mounting {kind}")
    finally:
        os.close(context)


def new_folder(mode: int, entries: tuple[Entry, ...]) -> int:
    tree = new_filesystem("tmpfs", f"mode={mode:o}")
    try:
        for name, content in entries:
            if isinstance(content, int):
                os.mkdir(name, content, dir_fd=tree)
            elif isinstance(content, str):
                os.symlink(content, name, dir_fd=tree)
            else:
                with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=tree), "wb") as file:
                    file.write(content)
    except OSError:
        os.close(tree)
        raise
    return tree


def new_overlay(upper: str, work: str, *lowers: str) -> int:
    """The first of `lowers` is the topmost."""
    layers: list[int] = []
    try:
        for number, path in enumerate((upper, work, *lowers)):
            layers.append(open_place(path, make=stat.S_IFDIR if number < 2 else 0))
        scratch = layers[1]
        try:  # An earlier mount's mark would refuse this one.
            os.unlink(_VOLATILE_MARK[-1], dir_fd=scratch)
            os.rmdir(_VOLATILE_MARK[-2], dir_fd=scratch)
        except FileNotFoundError:
            pass
        # By descriptor, since a path may hold a comma or a colon. `volatile` spares a sync of the whole disk.
        paths = [f"/proc/self/fd/{layer}" for layer in layers]
        named = f"upperdir={paths[0]}", f"workdir={paths[1]}", f"lowerdir={':'.join(paths[2:])}"
        # With an index, the kernel would refuse a layer that another server's overlay has too.
        tree = new_filesystem("overlay", *named, "userxattr", "volatile", "index=off")
        try:
            # The kernel gives these mode 0, which would stop whoever measures or removes the job's folder.
            for name in _VOLATILE_MARK:
                os.chmod(name, 0o700, dir_fd=scratch)
        except OSError:
            os.close(tree)
            raise OSError(
                errno.EROFS, f"the file system of {upper} cannot take an overlay's writes"
            ) from None
        return tree
    finally:
        for layer in layers:
            os.close(layer)
