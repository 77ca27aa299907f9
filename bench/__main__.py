"""Prints each figure beside its baseline from the same run: `python -m bench [NAME ...]`."""

import sys

from bench import agents, cluster, commands, components, footprint

MEASURES = {
    "batch": commands.batch,
    "profile": commands.profile,
    "scale": commands.scale,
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
