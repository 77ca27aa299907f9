name: offline
version: 1.0.0
description: Runs a bash command line, with no network.
capabilities:
  shell:
    allow: [bash]
  resources:
    cgroup_pids_max: 1024
    max_processes: 1024
    max_open_files: 65536
