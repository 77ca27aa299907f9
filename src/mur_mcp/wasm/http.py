"""wasi:http, with every request sent to the address that the host chooses for its origin.

wasmtime would send a request wherever the guest says, and has no hook on it. So we replace `handle`, the only
function that sends one. The host cannot call wasmtime's own functions, but a small component of ours can.
"""

from typing import Any

from wasmtime import Engine
from wasmtime.component import Component, Linker, Variant

from mur_mcp.wasm.call import current

# The version that this wasmtime defines, which serves every earlier 0.2.
HANDLER = "wasi:http/outgoing-handler@0.2.12"
# The part of wasi:http that sends a request. A type that is imported must be spelt out whole.
IMPORTED = """
  (import "wasi:http/types@0.2.0" (instance $types
    (export "outgoing-request" (type $request (sub resource)))
    (export "request-options" (type (sub resource)))
    (export "future-incoming-response" (type (sub resource)))
    (type $schemes (variant (case "HTTP") (case "HTTPS") (case "other" string)))
    (export "scheme" (type $scheme (eq $schemes)))
    (type $dns-fields (record (field "rcode" (option string)) (field "info-code" (option u16))))
    (export "DNS-error-payload" (type $dns (eq $dns-fields)))
    (type $alert-fields (record (field "alert-id" (option u8)) (field "alert-message" (option string))))
    (export "TLS-alert-received-payload" (type $alert (eq $alert-fields)))
    (type $size-fields (record (field "field-name" (option string)) (field "field-size" (option u32))))
    (export "field-size-payload" (type $size (eq $size-fields)))
    (type $errors (variant
      (case "DNS-timeout") (case "DNS-error" $dns) (case "destination-not-found")
      (case "destination-unavailable") (case "destination-IP-prohibited") (case "destination-IP-unroutable")
      (case "connection-refused") (case "connection-terminated") (case "connection-timeout")
      (case "connection-read-timeout") (case "connection-write-timeout") (case "connection-limit-reached")
      (case "TLS-protocol-error") (case "TLS-certificate-error") (case "TLS-alert-received" $alert)
      (case "HTTP-request-denied") (case "HTTP-request-length-required")
      (case "HTTP-request-body-size" (option u64)) (case "HTTP-request-method-invalid")
      (case "HTTP-request-URI-invalid") (case "HTTP-request-URI-too-long")
      (case "HTTP-request-header-section-size" (option u32)) (case "HTTP-request-header-size" (option $size))
      (case "HTTP-request-trailer-section-size" (option u32)) (case "HTTP-request-trailer-size" $size)
      (case "HTTP-response-incomplete") (case "HTTP-response-header-section-size" (option u32))
      (case "HTTP-response-header-size" $size) (case "HTTP-response-body-size" (option u64))
      (case "HTTP-response-trailer-section-size" (option u32)) (case "HTTP-response-trailer-size" $size)
      (case "HTTP-response-transfer-coding" (option string))
      (case "HTTP-response-content-coding" (option string))
      (case "HTTP-response-timeout") (case "HTTP-upgrade-failed") (case "HTTP-protocol-error")
      (case "loop-detected") (case "configuration-error") (case "internal-error" (option string))))
    (export "error-code" (type (eq $errors)))
    (export "[method]outgoing-request.scheme"
      (func (param "self" (borrow $request)) (result (option $scheme))))
    (export "[method]outgoing-request.authority"
      (func (param "self" (borrow $request)) (result (option string))))
    (export "[method]outgoing-request.set-scheme"
      (func (param "self" (borrow $request)) (param "scheme" (option $scheme)) (result (result))))
    (export "[method]outgoing-request.set-authority"
      (func (param "self" (borrow $request)) (param "authority" (option string)) (result (result))))))
  (alias export $types "outgoing-request" (type $request))
  (alias export $types "request-options" (type $options))
  (alias export $types "future-incoming-response" (type $future))
  (alias export $types "scheme" (type $scheme))
  (alias export $types "error-code" (type $error))
  (import "wasi:http/outgoing-handler@0.2.0" (instance $handler
    (export "handle" (func (param "request" (own $request)) (param "options" (option (own $options)))
      (result (result (own $future) (error $error)))))))
"""
# Its one page of memory holds each result at 0, and each string at 64. A longer string traps.
_SENDER = f"""
(component {IMPORTED}
  (core module $heap (memory (export "memory") 1 1)
    (func (export "realloc") (param i32 i32 i32 i32) (result i32) (i32.const 64)))
  (core instance $heap (instantiate $heap))
  (alias core export $heap "memory" (core memory $memory))
  (alias core export $heap "realloc" (core func $realloc))
  (core func $scheme (canon lower (func $types "[method]outgoing-request.scheme")
    (memory $memory) (realloc $realloc)))
  (core func $authority (canon lower (func $types "[method]outgoing-request.authority")
    (memory $memory) (realloc $realloc)))
  (core func $set-scheme (canon lower (func $types "[method]outgoing-request.set-scheme") (memory $memory)))
  (core func $set-authority (canon lower (func $types "[method]outgoing-request.set-authority")
    (memory $memory)))
  (core func $handle (canon lower (func $handler "handle") (memory $memory) (realloc $realloc)))
  (core func $return (canon resource.drop $request))
  (core module $sender
    (import "http" "scheme" (func $scheme (param i32 i32)))
    (import "http" "authority" (func $authority (param i32 i32)))
    (import "http" "set-scheme" (func $set-scheme (param i32 i32 i32 i32 i32) (result i32)))
    (import "http" "set-authority" (func $set-authority (param i32 i32 i32 i32) (result i32)))
    (import "http" "handle" (func $handle (param i32 i32 i32 i32)))
    (import "http" "return" (func $return (param i32)))
    (func (export "scheme") (param $borrowed i32) (result i32)
      (call $scheme (local.get $borrowed) (i32.const 0)) (call $return (local.get $borrowed)) (i32.const 0))
    (func (export "authority") (param $borrowed i32) (result i32)
      (call $authority (local.get $borrowed) (i32.const 0))
      (call $return (local.get $borrowed)) (i32.const 0))
    (func (export "send") (param $request i32) (param $has-options i32) (param $options i32)
                          (param $text i32) (param $length i32) (result i32)
      (if (i32.or
            (call $set-scheme (local.get $request) (i32.const 1) (i32.const 0) (i32.const 0) (i32.const 0))
            (call $set-authority (local.get $request) (i32.const 1) (local.get $text) (local.get $length)))
        (then unreachable))
      (call $handle (local.get $request) (local.get $has-options) (local.get $options) (i32.const 0))
      (i32.const 0)))
  (core instance $sender (instantiate $sender (with "http" (instance
    (export "scheme" (func $scheme)) (export "authority" (func $authority))
    (export "set-scheme" (func $set-scheme)) (export "set-authority" (func $set-authority))
    (export "handle" (func $handle)) (export "return" (func $return))))))
  (func (export "scheme") (param "request" (borrow $request)) (result (option $scheme))
    (canon lift (core func $sender "scheme") (memory $memory)))
  (func (export "authority") (param "request" (borrow $request)) (result (option string))
    (canon lift (core func $sender "authority") (memory $memory)))
  (func (export "send") (param "request" (own $request)) (param "options" (option (own $options)))
    (param "address" string) (result (result (own $future) (error $error)))
    (canon lift (core func $sender "send") (memory $memory) (realloc $realloc))))
"""


class HttpSender:
    """What a guest calls in place of wasmtime's `handle`. The `native` linker still has that one."""

    def __init__(self, engine: Engine, native: Linker) -> None:
        self._component, self._native = Component(engine, _SENDER), native

    def handle(self, store: Any, request: Any, options: Any) -> Any:
        call = current.call
        call.sender = call.sender or self._native.instantiate(store, self._component)
        scheme, authority = (
            call.sender.get_func(store, name)(store, request) for name in ("scheme", "authority")
        )
        try:
            # With no scheme, wasmtime too would use TLS.
            address = call.address(scheme.tag.lower() if scheme else "https", authority or "")
        except ValueError:
            for resource in filter(None, (request, options)):
                resource.drop(store)
            return Variant("HTTP-request-denied")
        return call.sender.get_func(store, "send")(store, request, options, address)
