"""One attempt at a job, from its spec to its settlement.

It owns the attempt's folder, workspace and sandbox, and reaches its run only through the seam. Each kind of
capsule has a runner: `commands`, `agent/` for our own loop, `agent_cli/`, and `artifacts` for components.
"""
