"""A warm call of a small tool, through our runtime and through wasmtime alone."""

import time
from contextlib import nullcontext
from statistics import median

import anyio
from wasmtime import Engine, Store, WasiConfig
from wasmtime.component import Component, Linker, Record

from bench.measuring import against, finish, new_home, timed, warm_server
from mur_mcp.config.capabilities import ComponentLimits
from mur_mcp.wasm.call import Export, GuestGrants, Preopen
from mur_mcp.wasm.runtime import Runtime
from tests.support.mur import REPOSITORY

TOOL = REPOSITORY / "capsules/wordcount/capsule.wasm"


async def _compare(mur):
    runtime, grants = (
        Runtime(mur.home),
        GuestGrants(ComponentLimits(), nullcontext, [Preopen(mur.project, ".", True)]),
    )
    component, linker = Component.from_file(engine := Engine(), TOOL), Linker(engine)
    linker.add_wasip2()
    index = component.get_export_index("run", component.get_export_index("murmur:tool/run@0.1.0"))

    def directly():
        with Store(engine) as store:
            (wasi := WasiConfig()).preopen_dir(str(mur.project), ".")
            store.set_wasi(wasi)
            vars(given := Record()).update({"data": "two words", "log-path": None})
            assert (
                '"words": 2' in linker.instantiate(store, component).get_func(store, index)(store, given).data
            )

    ours, bare = [], []
    for _ in range(20):
        bare += [timed(directly) for _ in range(100)]
        for _ in range(100):
            started = time.perf_counter()
            result = await runtime.call(
                Export(TOOL, "wordcount", "tool"), [{"data": "two words"}], grants, False
            )
            ours.append(time.perf_counter() - started)
            assert '"words": 2' in result["data"]
    return median(ours), median(bare)


def warm_call():
    with new_home() as mur, warm_server(mur) as wire:
        ours, bare = anyio.run(_compare, mur)
        whole = median(timed(finish, wire, ["two words"], agent="wordcount") for _ in range(200))
    yield against("warm WebAssembly call, p50", ours, bare, "wasmtime", 2)
    yield against("the same as a whole job over MCP", whole, bare, "wasmtime", None)
