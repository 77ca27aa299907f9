"""One attempt at a job, from its spec to its settlement.

It owns the attempt's folder, workspace and sandbox, and reaches its run only through the seam. `runners/` has
one runner for each kind of capsule, `agent/` is our own agent loop, and `artifacts/` calls components.
"""
