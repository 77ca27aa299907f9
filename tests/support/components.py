"""Components built for the tests."""

import shutil
import subprocess
import sys
from pathlib import Path

from wasmtime import wat2wasm

from tests.support.mur import REPOSITORY

COMPONENTIZE = str(Path(sys.executable).with_name("componentize-py"))

_TOOL = """
(component {outer}
  (core module $m
    (memory (export "memory") 1) {fields}
    (func (export "realloc") (param i32 i32 i32 i32) (result i32) (i32.const 1024))
    (func (export "run") (param i32) (param $text i32) (param $size i32) (param i32 i32 i32) (result i32)
      {body}
      (i32.store8 (i32.const 16) (i32.const 1))
      (i32.store (i32.const 20) (local.get $text))
      (i32.store (i32.const 24) (local.get $size))
      (i32.const 0)))
  (core instance $i (instantiate $m)) {instances}
  (type $status (enum "passed" "failed" "error"))
  (type $in (record (field "data" (option string)) (field "log-path" (option string))))
  (type $out (record (field "status" $status) (field "summary" (option string)) (field "data" (option string))
    (field "data-path" (option string)) (field "truncated" bool)
    (field "metadata" (list (tuple string string)))))
  (func $run (param "input" $in) (result $out) (canon lift (core func $i "run")
    (memory (core memory $i "memory")) (realloc (core func $i "realloc"))))
  (instance $tool (export "status" (type $status)) (export "tool-input" (type $in))
    (export "tool-result" (type $out)) (export "run" (func $run)))
  (export "{export}" (instance $tool)))
"""
SPIN = "(loop $again (br $again))"
BALLOON = "(loop $again (drop (memory.grow (i32.const 16))) (br $again))"


def wat_tool(body="", fields="", instances=0, outer="", export="murmur:tool/run@0.1.0"):
    """Runs `body`, then echoes its input."""
    more = "(core instance (instantiate $m))" * instances
    return bytes(wat2wasm(_TOOL.format(body=body, fields=fields, instances=more, outer=outer, export=export)))


def place(mur, folder, content, **manifest):
    name = Path(folder).name
    file = mur.write(f"{folder}/murmur.yaml", {"name": name, "version": "1.0.0", **manifest}).with_name(
        "guest.wasm"
    )
    file.unlink(missing_ok=True)
    file.symlink_to(content) if isinstance(content, Path) else file.write_bytes(content)
    return name


def lone_tool(mur, name, content, **limits):
    return place(mur, f"capsules/{name}", content, runtime="tool", capabilities={"limits": limits})


def build_python_guest(folder):
    shutil.copytree(REPOSITORY / "wit/deps", folder / "wit/deps")
    shutil.copy(REPOSITORY / "tests/guest/world.wit", folder / "wit")
    shutil.copy(REPOSITORY / "tests/guest/app.py", folder)
    names = {"murmur:tool/run@0.2.0": "murmur_tool_run", "murmur:capsule/run@0.1.0": "murmur_capsule_run"}
    renames = [f"--export-interface-name={old}={new}" for old, new in names.items()]
    renames.append("--import-interface-name=murmur:tool/run@0.1.0=run")
    command = [
        COMPONENTIZE,
        "-d",
        "wit",
        "-w",
        "everything",
        *renames,
        "componentize",
        "app",
        "-o",
        "guest.wasm",
    ]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "guest.wasm"
