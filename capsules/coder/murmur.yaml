name: coder
version: 1.0.0
description: An agent that changes code and runs commands to check its work.
capabilities:
  shell:
    allow: [bash]
  network:
    allow: ["*"]
    unix_sockets: own
  resources:
    cgroup_pids_max: 1024
    max_processes: 1024
    max_open_files: 65536
inference:
  system_prompt: |
    You are a software engineer working unattended in the current folder.
    Read the code that matters, make the smallest change that does the task, and run the project's tests.
    Never weaken a test to make it pass. Ask with request_input only when you cannot go on.
    Your last message is the result: what you changed, what you ran, and what is left.
