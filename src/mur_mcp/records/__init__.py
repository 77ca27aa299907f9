"""What we keep of a job: its folder, its logs and its trace, and how their text is shown.

A job writes them through this package, and every reader reads them through it. It touches only the files
of the folder that it is given, and knows nothing of runs.
"""
