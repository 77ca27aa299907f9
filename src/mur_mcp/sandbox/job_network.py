"""The sandbox's calls into network/edge.py."""

from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.job_context import JobContext
from mur_mcp.sandbox.network import edge
from mur_mcp.sandbox.policy import Policy


async def start_proxy(job: JobContext, policy: Policy, confinement: Confinement) -> int | None:
    members = job.tree.members if job.tree and policy.spec.loopback else None
    return await edge.start_proxy(
        confinement, policy.network.allow, job.denied_hosts.append, job.serve, members
    )


async def publish(job: JobContext, confinement: Confinement, port: int) -> str | None:
    return await edge.publish(confinement, port, job.serve)
