"""The ways in and out of a job's network.

The proxy leads out, to the hosts of `network.allow`. A gateway leads to one service, and adds a secret that
the job cannot read. The relay leads in, to a service's port. `edge` opens them for a job. They own only the
sockets that they accept and make, and all run on one thread of their own.
"""
