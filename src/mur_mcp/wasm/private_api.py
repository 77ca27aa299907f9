"""All use of wasmtime's private API, which is why its version is pinned.

The public API cannot stop one call among several, and it refuses a memory's growth silently, so that a
limit looks like a crash. So we give it an epoch callback, and allocate the guests' memories ourselves.
"""

import ctypes
import itertools
import mmap
from dataclasses import dataclass
from typing import Any

import wasmtime
from wasmtime import _ffi

from mur_mcp.wasm.call import GuestCall, current

ffi: Any = _ffi

_Finalizer = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_NO_FINALIZER = _Finalizer()
_MAP_FAILED = ctypes.c_void_p(-1).value
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.PyDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
# Unmapping a large memory is slow, so this one lets go of the GIL.
_unmap = ctypes.CDLL(None).munmap
_unmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@dataclass
class _Memory:
    call: GuestCall
    mapping: int
    guard: int
    capacity: int
    size: int = 0


_memories: dict[int, _Memory] = {}
_numbers = itertools.count(1)


def _error(text: bytes) -> int | None:
    return ctypes.cast(ffi.wasmtime_error_new(text), ctypes.c_void_p).value


def _describe(number: int, size: Any, capacity: Any) -> int:
    memory = _memories[number]
    size[0], capacity[0] = memory.size, memory.capacity
    return memory.mapping + memory.guard


def _grow(number: int, size: int) -> int | None:
    memory = _memories[number]
    if not memory.call.take_memory(size - memory.size):
        return _error(b"over memory_bytes")
    if size > memory.capacity or _libc.mprotect(memory.mapping + memory.guard, size, _READ_WRITE):
        return _error(b"the host has no more memory")
    memory.size = size
    return 0


def _free(number: int) -> None:
    memory = _memories.pop(number)
    _unmap(memory.mapping, memory.capacity + 2 * memory.guard)


def _create(_: int, request: Any, result: Any) -> int | None:
    wanted = request[0]
    guard, capacity = wanted.guard_size_in_bytes, max(wanted.reserved_size_in_bytes, wanted.minimum)
    mapping = _libc.mmap(None, capacity + 2 * guard, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if mapping == _MAP_FAILED:
        return _error(b"the host has no more address space")
    _memories[number := next(_numbers)] = _Memory(current.call, mapping, guard, capacity)
    if error := _grow(number, wanted.minimum):
        _free(number)
        return error
    memory = result[0]
    memory.env, memory.get_memory, memory.grow_memory, memory.finalizer = number, _DESCRIBE, _GROW, _FREE
    return 0


def _on_epoch(_context: Any, _env: Any, next_deadline: Any, _kind: Any) -> int | None:
    next_deadline[0] = 1
    return _error(b"stopped") if current.call.stopped.is_set() else 0


_DESCRIBE = ffi.wasmtime_memory_get_callback_t(_describe)
_GROW = ffi.wasmtime_memory_grow_callback_t(_grow)
_FREE = _Finalizer(_free)
_CREATE = ffi.wasmtime_new_memory_callback_t(_create)
_ON_EPOCH = ffi.dll.wasmtime_store_epoch_deadline_callback.argtypes[1](_on_epoch)


def new_engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.epoch_interruption = True
    config.memory_init_cow = False
    creator = ffi.wasmtime_memory_creator_t(None, _CREATE, _NO_FINALIZER)
    ffi.wasmtime_config_host_memory_creator_set(config.ptr(), ctypes.byref(creator))
    return wasmtime.Engine(config)


def make_stoppable(store: wasmtime.Store) -> None:
    """At each new epoch the store's guest then stops if its own call was stopped, and otherwise goes on."""
    store.set_epoch_deadline(1)
    ffi.wasmtime_store_epoch_deadline_callback(store.ptr(), _ON_EPOCH, None, _NO_FINALIZER)
