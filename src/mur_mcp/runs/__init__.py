"""Runs: the calls that hand off work, from the request to the record of how each job ended.

`Supervisor` is the way in. A request is checked into a Plan, a driver runs its jobs through the job seam, and
the store records them for every server on the same home. This package owns the store and the runs' folders.
It starts no process and writes to no project by itself: jobs and workspaces do.
"""
