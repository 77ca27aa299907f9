"""What a caller is told of a run: typed views (`types`), made from the store (`status`), as text (`wording`).

The tools, the command line, the page and the Python API all read these. Nothing here changes a run.
"""
