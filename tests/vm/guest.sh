#!/bin/bash
# Runs in the guest, as root, and runs the tests as an ordinary user in a login session.
set -eu
echo "127.0.0.1 localhost" >/etc/hosts

run_tests() {
  runuser --login "$1" --command "cd /src && MUR_TEST_GUEST=1 PYTHONPATH=/src/src:/src/site$2 \
    python3 -m pytest -v -m 'not model' -p no:cacheprovider --timeout 900 --color=no --tb=short --durations 8 $3"
}

# A login that overlaps the end of the last one gets no user manager, so wait until all of that one is gone.
log_out() {
  loginctl terminate-user tester || true
  while loginctl show-user tester &>/dev/null; do sleep 0.1; done
  systemctl stop user-1000.slice
}

echo "== systemd as it comes, through pystemd"
# Emulation is slow, so these are left to the host: what starts servers for other ends, and most of the proxy.
elsewhere='io_max_throttles or namespaces_are_refused or ubuntu or few_descriptors or (test_sandbox and landlock)'
# The guest has no git.
elsewhere+=' or while_git_works'
network='ignores_the_proxy or redirect or service or refusal_is_shown or only_if_listed or listed_port or ipv6'
network+=' or inward or host_header or offline'
run_tests tester :/opt/pystemd "tests/vm tests/sandbox/test_{limits,confinement,lesser_hosts,sandbox}.py \
  tests/sandbox/network/test_{jobs,proxy}.py tests/process/test_landlock_guard.py \
  -k 'not ($elsewhere) and (not (test_jobs.py or test_proxy.py) or $network)'"

echo "== ordinary work as root"
run_tests root "" tests/vm/test_ordinary_work.py

echo "== with the io controller delegated by doctor's own fix, through systemd-run"
fix=$(runuser --login tester --command 'PYTHONPATH=/src/src:/src/site python3 -m mur_mcp doctor')
eval "$(sed -n 's/^ *fix: as root: \(.*\); then log in again$/\1/p' <<<"$fix")"
log_out
run_tests tester "" "tests/vm/test_systemd.py tests/sandbox/test_limits.py tests/sandbox/test_lifetime.py -k 'route or io_max or test_3 or outlives or killed'"

echo "== every guest test passed"
