"""What a job costs on a two-node Ray cluster, against running it in the server's process."""

from statistics import median

from bench.measuring import against, finish, new_home, timed, warm_server
from tests.support.cluster import Cluster


def _per_job(mur):
    with warm_server(mur) as wire:
        return median(timed(finish, wire, ["true"] * 200) for _ in range(3)) / 200


def cost_per_job():
    with new_home() as mur:
        local = _per_job(mur)
        with Cluster() as cluster:
            cluster.add_node("one")
            cluster.add_node("two")
            mur.configure(executor={"ray": cluster.address})
            mur.env |= cluster.env
            remote = _per_job(mur)
    yield against("a `true` job on Ray, in a batch of 200", remote, local, "in process", 3)
