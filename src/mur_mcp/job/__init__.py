"""One job: its folders, trace, tools, budget and agent loop."""
