"""A job's files: where it works, what it changed, and bringing that to the user's folder.

A `Workspace` (workspace.py) prepares, records and releases them. A `Snapshot` is a folder at one moment, a
`ChangeSet` is two of them, and their contents lie once in the project's content store. `KeptChanges`
(kept.py) reads a record afterwards. Only users_folder.py writes into a user's project, and only branch.py
into their git.
"""
