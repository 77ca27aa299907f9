"""What a guest can import: WASI with waits that can be interrupted, and Murmur's interfaces."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from wasmtime import Engine, WasmtimeError
from wasmtime.component import (
    Component,
    ComponentInstanceType,
    FuncType,
    Linker,
    LinkerInstance,
    Record,
    ResourceType,
    Variant,
)

from mur_mcp.errors import MurError
from mur_mcp.wasm.call import current
from mur_mcp.wasm.interfaces import IMPORTS

# The version that this wasmtime defines, which serves every earlier 0.2.
_POLL = "wasi:io/poll@0.2.12"
# Toolchains import these without using them, the second for its types. A use fails, naming the import.
_UNUSED = ("wasi:http/", "murmur:tool/run@")
_LONGEST_PAUSE_SECS = 0.01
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
    if name == "emit-chunk":
        return current.call.print(arguments[0].encode())
    if name == "emit-thinking-chunk":
        return None
    return lowered(current.call.ask_host(name, [lifted(argument) for argument in arguments]))


def _refuse(interface: str, *_: Any) -> None:
    call = current.call
    call.stop(MurError("E-RUN-002", f"{call.name} used {interface}, which is not served"))


class Linking:
    """Gives each component a linker with the imports that we serve."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._asker = engine, Component(engine, _ASKER)
        self._native = Linker(engine)
        self._native.add_wasip2()

    def linker_for(self, component: Component, name: str) -> Linker:
        imports = component.type.imports(self._engine)
        for wanted, extern in imports.items():
            if (
                wanted not in IMPORTS
                and not wanted.startswith(("wasi:", *_UNUSED))
                and self._has_functions(extern.ty)
            ):
                raise MurError("E-RUN-002", f"{name} imports {wanted}, which is not served")
        linker = Linker(self._engine)
        linker.add_wasip2()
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
            self._define_unused(root, imports)
        return linker

    def _define_unused(self, root: LinkerInstance, imports: dict[str, Any]) -> None:
        """wasmtime's own define_unknown_imports_as_traps would also hide every WASI of an earlier version."""
        resources: list[ResourceType] = []
        for interface, extern in imports.items():
            items = extern.ty.exports(self._engine) if isinstance(extern.ty, ComponentInstanceType) else {}
            with root.add_instance(interface) if interface.startswith(_UNUSED) else nullcontext() as stubs:
                for name, kind in ((name, item.ty) for name, item in items.items()):
                    # A resource that was seen before is another interface's, and needs no definition here.
                    if isinstance(kind, ResourceType) and kind not in resources:
                        resources.append(kind)
                        if stubs:
                            stubs.add_resource(name, ResourceType.host(len(resources)), lambda *_: None)
                    elif stubs and isinstance(kind, FuncType):
                        stubs.add_func(name, partial(_guarded, _refuse, interface))

    def _has_functions(self, item: object) -> bool:
        if isinstance(item, ComponentInstanceType):
            return any(self._has_functions(extern.ty) for extern in item.exports(self._engine).values())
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
