"""WebAssembly components, run in this process under limits."""

from mur_mcp.wasm.call import CallDeadline, Grants, Mount
from mur_mcp.wasm.interfaces import require_hook_version
from mur_mcp.wasm.runtime import Runtime

__all__ = ["CallDeadline", "Grants", "Mount", "Runtime", "require_hook_version"]
