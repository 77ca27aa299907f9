"""WebAssembly components, run in this process under limits. `runtime.Runtime` is the way in.

A guest reaches only what its call's GuestGrants hold. We write only a cache of compiled code.
"""
