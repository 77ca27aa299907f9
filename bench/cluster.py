"""What a job costs on a two-node Ray cluster, against running it in the server's process."""

from statistics import median

from bench.measuring import against, finish, new_home, timed, warm_server
from tests.support.cluster import Cluster

JOBS, ROUNDS = 200, 7


def cost_per_job():
    with new_home() as here, new_home() as there, Cluster() as cluster:
        cluster.add_node("one")
        cluster.add_node("two")
        there.configure(executor={"ray": cluster.address})
        there.env |= cluster.env
        with warm_server(there) as on_ray, warm_server(here) as in_process:
            rounds = [
                [timed(finish, wire, ["true"] * JOBS) / JOBS for wire in (on_ray, in_process)]
                for _ in range(ROUNDS)
            ]
    remote, local = map(median, zip(*rounds, strict=True))
    yield against(f"a `true` job on Ray, in a batch of {JOBS}", remote, local, "in process", 3)
