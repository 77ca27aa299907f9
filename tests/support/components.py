"""Components built for the tests."""

import shutil
import subprocess
import sys
from pathlib import Path

from wasmtime import wat2wasm

from mur_mcp.wasm.http import IMPORTED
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


_MORE_HTTP = """
    (export "fields" (type $fields (sub resource)))
    (export "incoming-response" (type $response (sub resource)))
    (export "[constructor]fields" (func (result (own $fields))))
    (export "[constructor]outgoing-request" (func (param "headers" (own $fields)) (result (own $request))))
    (export "[method]outgoing-request.set-path-with-query"
      (func (param "self" (borrow $request)) (param "path-with-query" (option string)) (result (result))))
    (export "pollable" (type $arrival (eq $pollable)))
    (export "[method]future-incoming-response.subscribe"
      (func (param "self" (borrow $future)) (result (own $arrival))))
    (export "[method]incoming-response.status" (func (param "self" (borrow $response)) (result u16)))
    (export "[method]future-incoming-response.get" (func (param "self" (borrow $future))
      (result (option (result (result (own $response) (error $error)))))))
"""
_FETCHER = """
(component
  (import "wasi:io/poll@0.2.0" (instance $poll (export "pollable" (type $pollable (sub resource)))
    (export "[method]pollable.block" (func (param "self" (borrow $pollable))))))
  (alias export $poll "pollable" (type $pollable)) {imports}
  (core func $block (canon lower (func $poll "[method]pollable.block")))
  (core func $subscribe (canon lower (func $types "[method]future-incoming-response.subscribe")))
  (core module $heap (memory (export "memory") 1) (data (i32.const 511) "/{fixed}")
    (func (export "realloc") (param i32 i32 i32 i32) (result i32) (i32.const 1024)))
  (core instance $heap (instantiate $heap))
  (alias core export $heap "memory" (core memory $memory))
  (alias core export $heap "realloc" (core func $realloc))
  (core func $fields (canon lower (func $types "[constructor]fields")))
  (core func $request (canon lower (func $types "[constructor]outgoing-request")))
  (core func $scheme (canon lower (func $types "[method]outgoing-request.set-scheme") (memory $memory)))
  (core func $host (canon lower (func $types "[method]outgoing-request.set-authority") (memory $memory)))
  (core func $path
    (canon lower (func $types "[method]outgoing-request.set-path-with-query") (memory $memory)))
  (core func $handle (canon lower (func $handler "handle") (memory $memory) (realloc $realloc)))
  (core func $get
    (canon lower (func $types "[method]future-incoming-response.get") (memory $memory) (realloc $realloc)))
  (core func $status (canon lower (func $types "[method]incoming-response.status")))
  (core module $m
    (import "heap" "memory" (memory 1))
    (import "heap" "realloc" (func $realloc (param i32 i32 i32 i32) (result i32)))
    (import "http" "fields" (func $fields (result i32)))
    (import "http" "request" (func $request (param i32) (result i32)))
    (import "http" "scheme" (func $scheme (param i32 i32 i32 i32 i32) (result i32)))
    (import "http" "host" (func $host (param i32 i32 i32 i32) (result i32)))
    (import "http" "path" (func $path (param i32 i32 i32 i32) (result i32)))
    (import "http" "block" (func $block (param i32)))
    (import "http" "subscribe" (func $subscribe (param i32) (result i32)))
    (import "http" "handle" (func $handle (param i32 i32 i32 i32)))
    (import "http" "get" (func $get (param i32 i32)))
    (import "http" "status" (func $status (param i32) (result i32)))
    (export "memory" (memory 0)) (export "realloc" (func $realloc))
    (func $digit (param $at i32) (param $number i32)
      (i32.store8 (local.get $at) (i32.add (i32.const 48) (i32.rem_u (local.get $number) (i32.const 10)))))
    (func (export "run") (param i32) (param $text i32) (param $size i32) (param i32 i32 i32) (result i32)
      (local $asked i32) (local $code i32)
      (local.set $asked (call $request (call $fields)))
      (drop (call $scheme (local.get $asked) {scheme} (i32.const 0) (i32.const 0)))
      (drop (call $host (local.get $asked) {authority}))
      (drop (call $path (local.get $asked) (i32.const 1) (i32.const 511) (i32.const 1)))
      (call $handle (local.get $asked) (i32.const 0) (i32.const 0) (i32.const 128))
      (if (i32.eqz (i32.load8_u (i32.const 128))) (then
        (call $block (call $subscribe (i32.load (i32.const 136))))
        (call $get (i32.load (i32.const 136)) (i32.const 256))
        (local.set $code (call $status (i32.load (i32.const 280))))))
      (call $digit (i32.const 100) (i32.div_u (local.get $code) (i32.const 100)))
      (call $digit (i32.const 101) (i32.div_u (local.get $code) (i32.const 10)))
      (call $digit (i32.const 102) (local.get $code))
      (i32.store8 (i32.const 16) (i32.const 1))
      (i32.store (i32.const 20) (i32.const 100))
      (i32.store (i32.const 24) (i32.const 3))
      (i32.const 0)))
  (core instance $i (instantiate $m (with "heap" (instance $heap)) (with "http" (instance
    (export "fields" (func $fields)) (export "request" (func $request)) (export "scheme" (func $scheme))
    (export "host" (func $host)) (export "handle" (func $handle)) (export "get" (func $get))
    (export "block" (func $block)) (export "subscribe" (func $subscribe))
    (export "status" (func $status)) (export "path" (func $path))))))
""" + _TOOL[_TOOL.index("  (type $status") :]


def wat_fetcher(version="0.2.0", scheme="HTTP", addressed=True, fixed=""):
    """Asks for / at the `host:port` that is its input, or at `fixed`. Answers with the status, or 000."""
    imports = (
        IMPORTED.replace("@0.2.0", f"@{version}")
        .replace('response" (type (sub', 'response" (type $future (sub')
        .replace("(type (eq $errors)))", f"(type $error (eq $errors))){_MORE_HTTP}")
    )
    text = f"(i32.const 512) (i32.const {len(fixed)})" if fixed else "(local.get $text) (local.get $size)"
    source = _FETCHER.format(
        imports=imports,
        fixed=fixed,
        scheme=f"(i32.const {int(bool(scheme))}) (i32.const {int(scheme == 'HTTPS')})",
        authority=f"(i32.const {int(addressed)}) {text}",
        export="murmur:tool/run@0.1.0",
    )
    return bytes(wat2wasm(source))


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
