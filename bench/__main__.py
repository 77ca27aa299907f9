"""Prints each figure beside its baseline from the same run: `python -m bench [NAME ...]`."""

import sys

from bench import (
    afternoon,
    agents,
    cluster,
    commands,
    components,
    footprint,
    isolation,
    network,
    peers,
    workflows,
)

MEASURES = {
    "batch": commands.batch,
    "profile": commands.profile,
    "peers": peers.one_launch,
    "suite": peers.real_suite,
    "scale": commands.scale,
    "graphs": workflows.graph_scaling,
    "reply": workflows.problems_reply,
    "tools": workflows.tool_sizes,
    "afternoon": afternoon.replay,
    "files": isolation.records_and_copies,
    "proxy": network.download,
    "gateway": network.gateway,
    "handle": commands.handle,
    "wake": commands.wake,
    "start": footprint.start,
    "idle": footprint.idle,
    "store": footprint.full_store,
    "agents": agents.streaming,
    "wasm": components.warm_call,
    "ray": cluster.cost_per_job,
}

print("| work | measured | baseline | target | |\n|---|---|---|---|---|", flush=True)
for name in sys.argv[1:] or MEASURES:
    for row in MEASURES[name]():
        print(f"| {' | '.join(row)} |", flush=True)
