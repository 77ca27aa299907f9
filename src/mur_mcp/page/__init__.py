"""The live page of runs, for a browser's tab (web.py) and for hosts of MCP Apps (mcp/page_app.py).

It owns no state. It reads through the views and the log reader that the tools use, and acts through a
Supervisor, with that Supervisor's authority. api.py lists what it may ask, and static/ draws the answers.
"""
