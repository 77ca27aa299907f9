name: gemini
version: 1.0.0
description: An agent that changes code and runs commands, on your own Gemini CLI and its login.
capabilities:
  shell:
    allow: [bash]
  network:
    allow: ["*"]
    unix_sockets: own
  env:
    allow: [GEMINI_API_KEY, GOOGLE_GEMINI_BASE_URL, GOOGLE_CLOUD_PROJECT]
  resources:
    cgroup_pids_max: 1024
    max_processes: 1024
inference:
  transport: acp
  command: gemini
  args: [--acp]
