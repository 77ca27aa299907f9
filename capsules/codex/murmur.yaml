name: codex
version: 1.0.0
description: An agent that changes code and runs commands, on your own Codex and its login.
capabilities:
  shell:
    allow: [bash]
  network:
    allow: ["*"]
    unix_sockets: own
  env:
    allow: [CODEX_API_KEY]
  resources:
    cgroup_pids_max: 1024
    max_processes: 1024
inference:
  transport: process
  command: codex
