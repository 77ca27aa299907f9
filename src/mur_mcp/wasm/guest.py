"""Compiling, linking and calling a component. Everything here blocks, so it runs in a worker thread."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wasmtime import Store, WasiConfig, WasmtimeError
from wasmtime.component import (
    Component,
    ComponentInstanceType,
    FuncType,
    Linker,
    Record,
    Variant,
)

from mur_mcp.errors import MurError
from mur_mcp.files import write_whole
from mur_mcp.wasm import private_api
from mur_mcp.wasm.call import EXPORTS, IMPORTS, UNHEARD, GuestCall, Role, current, over_limit
from mur_mcp.wasm.http import HANDLER, HttpSender

# The version that this wasmtime defines, which serves every earlier 0.2.
_POLL = "wasi:io/poll@0.2.12"
# Toolchains import this for its types. A use fails, naming the import.
_TYPES_ONLY = "murmur:tool/run@"
_LONGEST_PAUSE_SECS = 0.01
_CACHED_FILES = 64
_LIMIT_ERRORS = {
    "instances": re.compile(r"instance count too high at ([0-9]+)"),
    "table_elements": re.compile(r"table minimum size of ([0-9]+) elements exceeds"),
}
_UNSERVED = re.compile(r"unknown import: `([^`]+)`|imports [a-z ]+`([^`]+)`, but a matching implementation")
# The host cannot ask a pollable whether it is ready, but a guest can.
_ASKER = """
(component
  (import "wasi:io/poll@0.2.0" (instance $poll
    (export "pollable" (type $pollable (sub resource)))
    (export "[method]pollable.ready" (func (param "self" (borrow $pollable)) (result bool)))))
  (alias export $poll "pollable" (type $pollable))
  (core func $ready (canon lower (func $poll "[method]pollable.ready")))
  (core func $return (canon resource.drop $pollable))
  (core module $asker
    (import "poll" "ready" (func $ready (param i32) (result i32)))
    (import "poll" "return" (func $return (param i32)))
    (func (export "ask") (param $borrowed i32) (result i32)
      (call $ready (local.get $borrowed))
      (call $return (local.get $borrowed))))
  (core instance $asker (instantiate $asker
    (with "poll" (instance (export "ready" (func $ready)) (export "return" (func $return))))))
  (func (export "ask") (param "which" (borrow $pollable)) (result bool)
    (canon lift (core func $asker "ask"))))
"""


class _Fields(Record):
    """An optional field that was not given is absent."""

    def __getattr__(self, name: str) -> None:
        return None


def lowered(value: Any) -> Any:
    if isinstance(value, dict):
        record = _Fields()
        vars(record).update((name.replace("_", "-"), lowered(inner)) for name, inner in value.items())
        return record
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return [lowered(inner) for inner in value] if isinstance(value, list) else value


def lifted(value: Any) -> Any:
    """Records become dicts, and a variant a (tag, payload) pair."""
    if isinstance(value, Record):
        return {name.replace("-", "_"): lifted(inner) for name, inner in vars(value).items()}
    if isinstance(value, Variant):
        return value.tag, lifted(value.payload)
    return [lifted(inner) for inner in value] if isinstance(value, list) else value


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    """wasmtime-py passes a host exception through one global, where another thread can pick it up."""
    call = current.call
    try:
        result = function(*arguments)
    except BaseException as error:
        call.stop(MurError("E-RUN-001", f"{call.name} crashed in a call to the host: {error}"))
    else:
        if not call.stopped.is_set():
            return result
    raise WasmtimeError("stopped")


def _serve(name: str, _store: Any, *arguments: Any) -> Any:
    if name == "emit-chunk" and name not in current.call.grants.imports:
        return current.call.print(arguments[0].encode())
    if name in UNHEARD:
        return None
    return lowered(current.call.ask_host(name, [lifted(argument) for argument in arguments]))


def _refuse(interface: str, *_: Any) -> None:
    call = current.call
    call.stop(MurError("E-RUN-002", f"{call.name} used {interface}, which is not served"))


class Compiler:
    """Compiles components through a cache on disk, and links them with the imports that we serve."""

    def __init__(self, cache: Path) -> None:
        self.engine, self._cache = private_api.new_engine(), cache
        self._salt = f"{version('wasmtime')} {os.uname().machine}".encode()
        self._asker, self._native = Component(self.engine, _ASKER), Linker(self.engine)
        self._native.add_wasip2()
        self._native.add_wasi_http()
        self._http = HttpSender(self.engine, self._native)

    def compile(self, path: Path) -> Component:
        """The cache holds native code, so it lies in $MUR_HOME, where no job can write."""
        content = path.read_bytes()
        cached = self._cache / hashlib.sha256(self._salt + content).hexdigest()
        with suppress(WasmtimeError, OSError):
            os.utime(cached)
            return Component.deserialize_file(self.engine, str(cached))
        try:
            component = Component(self.engine, content)
        except WasmtimeError as error:
            remedy = "build it as a WASI 0.2 component"
            raise MurError("E-RUN-001", f"{path} did not compile: {_brief(error)}", remedy) from None
        with suppress(OSError):
            self._cache.mkdir(parents=True, exist_ok=True)
            write_whole(cached, bytes(component.serialize()), durable=True)
            for old in sorted(self._cache.iterdir(), key=os.path.getmtime)[:-_CACHED_FILES]:
                old.unlink()
        return component

    def linker_for(self, component: Component, name: str) -> Linker:
        imports = component.type.imports(self.engine)
        for wanted, extern in imports.items():
            if not wanted.startswith(("wasi:", *IMPORTS, _TYPES_ONLY)) and self._has_functions(extern.ty):
                raise MurError("E-RUN-002", f"{name} imports {wanted}, which is not served")
        linker = Linker(self.engine)
        linker.add_wasip2()
        linker.add_wasi_http()
        linker.allow_shadowing = True
        with linker.root() as root:
            # A native wait cannot be interrupted.
            with root.add_instance(_POLL) as poll:
                poll.add_func("poll", partial(_guarded, self._poll))
                poll.add_func("[method]pollable.block", partial(_guarded, self._block))
            for interface in IMPORTS.keys() & imports.keys():
                with root.add_instance(interface) as served:
                    for function in IMPORTS[interface]:
                        served.add_func(function, partial(_guarded, _serve, function))
            with root.add_instance(HANDLER) as handler:
                handler.add_func("handle", partial(_guarded, self._http.handle))
            for interface in (name for name in imports if name.startswith(_TYPES_ONLY)):
                with root.add_instance(interface) as refused:
                    refused.add_func("run", partial(_guarded, _refuse, interface))
        return linker

    def _has_functions(self, item: object) -> bool:
        if isinstance(item, ComponentInstanceType):
            return any(self._has_functions(extern.ty) for extern in item.exports(self.engine).values())
        return isinstance(item, FuncType)

    def _poll(self, store: Any, pollables: list[Any]) -> list[int]:
        call, pause = current.call, _LONGEST_PAUSE_SECS / 200
        if not pollables:
            raise ValueError("it polled an empty list")
        call.is_ready = call.is_ready or self._native.instantiate(store, self._asker).get_func(store, "ask")
        while not (ready := [index for index, each in enumerate(pollables) if call.is_ready(store, each)]):
            if call.stopped.wait(pause := min(pause * 2, _LONGEST_PAUSE_SECS)):
                break
        for pollable in pollables:
            pollable.drop(store)
        return ready

    def _block(self, store: Any, pollable: Any) -> None:
        self._poll(store, [pollable])


def _brief(error: Exception) -> str:
    """The cause, without the backtrace before it."""
    return " ".join(str(error).rpartition("Caused by:")[2].split())[:400]


class Guest:
    """A compiled component, instantiated afresh for each call."""

    def __init__(self, compiler: Compiler, path: Path, name: str) -> None:
        self._engine, self._component = compiler.engine, compiler.compile(path)
        self._linker = compiler.linker_for(self._component, name)
        self.new_epoch = self._engine.increment_epoch
        imports = self._component.type.imports(self._engine)
        self.uses_http = any(name.startswith("wasi:http/") for name in imports)

    def call(self, call: GuestCall, role: Role, function: str, arguments: Sequence[Any]) -> Any:
        index, limits = self._find(call.name, role, function), call.grants.limits
        current.call = call
        try:
            with Store(self._engine) as store:
                store.set_wasi(_wasi(call))
                if self.uses_http:
                    store.set_wasi_http()
                store.set_limits(table_elements=limits.table_elements, instances=limits.instances)
                private_api.make_stoppable(store)
                target = self._linker.instantiate(store, self._component).get_func(store, index)
                assert target
                result = lifted(target(store, *map(lowered, arguments)))
        except (WasmtimeError, TypeError, ValueError) as error:
            raise call.failure or _explain(call, error) from None
        finally:
            call.return_memory()
            del current.call
        # A guest may catch a refused allocation and carry on; it has still hit the limit.
        if call.failure:
            raise call.failure
        return result

    def _find(self, name: str, role: Role, function: str) -> Any:
        interface = next(filter(None, map(self._component.get_export_index, EXPORTS[role])), None)
        if index := interface and self._component.get_export_index(function, interface):
            return index
        has = ", ".join(self._component.type.exports(self._engine))[:300] or "nothing"
        what = f"{name} does not export `{function}` of {' or '.join(EXPORTS[role])}; it exports {has}"
        raise MurError("E-RUN-001", what, f"build it as a {role}")


def _wasi(call: GuestCall) -> WasiConfig:
    config = WasiConfig()
    config.stdout_custom = config.stderr_custom = call.print
    if call.grants.env:
        config.env = [tuple(map(lowered, pair)) for pair in call.grants.env.items()]
    for mount in call.grants.mounts:
        config.preopen_dir(str(mount.folder), mount.guest_path, mount.writable)
    return config


def _explain(call: GuestCall, error: Exception) -> MurError:
    # Only the cause is searched: the backtrace holds names that the guest chose.
    for key, pattern in _LIMIT_ERRORS.items():
        if tried := pattern.search(_brief(error)):
            return over_limit(call.name, key, getattr(call.grants.limits, key), tried[1])
    if unserved := _UNSERVED.search(str(error)):
        return MurError("E-RUN-002", f"{call.name} imports {unserved[1] or unserved[2]}, which is not served")
    printed = " ".join(call.printed[-400:].decode(errors="replace").split())
    what = f"{call.name} crashed: {_brief(error)}"
    return MurError("E-RUN-001", f"{what}; it printed: {printed}" if printed else what)
