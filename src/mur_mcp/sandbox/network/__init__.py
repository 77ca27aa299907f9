"""The ways in and out of a job that has a network of its own.

The proxy leads out, to the hosts of `network.allow`; the relay leads in, to a service's port. `edge` opens
them for a job. They own only the sockets that they accept and make, and all run on one thread of their own.
"""
