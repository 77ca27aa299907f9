name: claude
version: 1.0.0
description: An agent that changes code and runs commands, on your own Claude Code and its login.
capabilities:
  shell:
    allow: [bash]
  network:
    allow: ["*"]
    unix_sockets: own
  env:
    allow: [ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, ANTHROPIC_BASE_URL, CLAUDE_CODE_OAUTH_TOKEN]
  resources:
    cgroup_pids_max: 1024
    max_processes: 1024
inference:
  transport: process
  command: claude
