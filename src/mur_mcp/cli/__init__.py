"""The way in for a person at a terminal: `mur-mcp` and its commands.

Each command opens a `Supervisor` with the operator's authority, and prints the views that the tools give.
The runs that a command starts end with it.
"""
