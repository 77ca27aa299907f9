"""Compiling and calling a component. Everything here blocks, so it runs in a worker thread."""

import hashlib
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wasmtime import Store, WasiConfig, WasmtimeError
from wasmtime.component import Component

from mur_mcp.errors import MurError
from mur_mcp.wasm import private_api
from mur_mcp.wasm.call import Call, current, over_limit
from mur_mcp.wasm.interfaces import EXPORTS, Role
from mur_mcp.wasm.linking import Linking, lifted, lowered

_CACHED_FILES = 64
_LIMIT_ERRORS = {
    "instances": re.compile(r"instance count too high at ([0-9]+)"),
    "table_elements": re.compile(r"table minimum size of ([0-9]+) elements exceeds"),
}
_UNSERVED = re.compile(r"unknown import: `([^`]+)`|imports [a-z ]+`([^`]+)`, but a matching implementation")


class Compiler:
    """Compiles components, through a cache on disk."""

    def __init__(self, cache: Path) -> None:
        self.engine = private_api.new_engine()
        self.linking = Linking(self.engine)
        self._cache = cache
        self._salt = f"{version('wasmtime')} {os.uname().machine}".encode()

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
            with tempfile.NamedTemporaryFile(dir=self._cache, delete=False) as draft:
                draft.write(component.serialize())
                draft.flush()
                os.fsync(draft.fileno())
            os.replace(draft.name, cached)
            for old in sorted(self._cache.iterdir(), key=os.path.getmtime)[:-_CACHED_FILES]:
                old.unlink()
        return component


def _brief(error: Exception) -> str:
    """The cause, without the backtrace before it."""
    return " ".join(str(error).rpartition("Caused by:")[2].split())[:400]


class Guest:
    """A compiled component, instantiated afresh for each call."""

    def __init__(self, compiler: Compiler, path: Path, name: str) -> None:
        self._engine, self._component = compiler.engine, compiler.compile(path)
        self._linker = compiler.linking.linker_for(self._component, name)
        self.new_epoch = self._engine.increment_epoch
        self._functions: dict[tuple[Role, str], Any] = {}

    def call(self, call: Call, role: Role, function: str, arguments: Sequence[Any]) -> Any:
        index, grants = self._find(call.name, role, function), call.grants
        current.call = call
        try:
            with Store(self._engine) as store:
                store.set_wasi(_wasi(call))
                store.set_limits(
                    table_elements=grants.limits.table_elements, instances=grants.limits.instances
                )
                private_api.make_stoppable(store)
                target = self._linker.instantiate(store, self._component).get_func(store, index)
                assert target
                result = lifted(target(store, *map(lowered, arguments)))
        except (WasmtimeError, TypeError, ValueError) as error:
            raise call.failure or _explain(call, error) from None
        finally:
            call.return_memory()
        # A guest may catch a refused allocation and carry on; it has still hit the limit.
        if call.failure:
            raise call.failure
        return result

    def _find(self, name: str, role: Role, function: str) -> Any:
        if (role, function) not in self._functions:
            interface = next(filter(None, map(self._component.get_export_index, EXPORTS[role])), None)
            index = interface and self._component.get_export_index(function, interface)
            if not index:
                has = ", ".join(self._component.type.exports(self._engine))[:300] or "nothing"
                what = (
                    f"{name} does not export `{function}` of {' or '.join(EXPORTS[role])}; it exports {has}"
                )
                raise MurError("E-RUN-001", what, f"build it as a {role}")
            self._functions[role, function] = index
        return self._functions[role, function]


def _wasi(call: Call) -> WasiConfig:
    config = WasiConfig()
    config.stdout_custom = config.stderr_custom = call.print
    if call.grants.env:
        config.env = [tuple(map(lowered, pair)) for pair in call.grants.env.items()]
    for mount in call.grants.mounts:
        config.preopen_dir(str(mount.folder), mount.guest_path, mount.writable)
    return config


def _explain(call: Call, error: Exception) -> MurError:
    # Only the cause is searched: the backtrace holds names that the guest chose.
    for key, pattern in _LIMIT_ERRORS.items():
        if tried := pattern.search(_brief(error)):
            return over_limit(call.name, key, getattr(call.grants.limits, key), tried[1])
    if unserved := _UNSERVED.search(str(error)):
        return MurError("E-RUN-002", f"{call.name} imports {unserved[1] or unserved[2]}, which is not served")
    printed = " ".join(call.printed[-400:].decode(errors="replace").split())
    return MurError(
        "E-RUN-001", f"{call.name} crashed: {_brief(error)}{f'; it printed: {printed}' if printed else ''}"
    )
