"""The MCP servers whose tools an agent uses."""
