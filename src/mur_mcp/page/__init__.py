"""The live page of runs, for a browser (web.py) and for hosts of MCP Apps (mcp_app.py)."""
