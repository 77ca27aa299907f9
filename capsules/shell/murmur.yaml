name: shell
version: 1.0.0
description: Runs a bash command line, with the network open.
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
