#!/bin/bash
# Runs in the guest, as root, and runs the tests as an ordinary user in a login session.
set -eu

as_tester() {
  runuser --login tester --command "cd /src && MUR_TEST_GUEST=1 PYTHONPATH=/src/src:/src/site$1 \
    python3 -m pytest -v -m 'not model' -p no:cacheprovider --timeout 900 --color=no --tb=short $2"
}

# A login that overlaps the end of the last one gets no user manager, so wait until all of that one is gone.
log_out() {
  loginctl terminate-user tester || true
  while loginctl show-user tester &>/dev/null; do sleep 0.1; done
  systemctl stop user-1000.slice
}

echo "== systemd as it comes, through pystemd"
as_tester :/opt/pystemd "tests/vm tests/host/test_limits.py tests/host/test_confinement.py tests/host/test_lesser_hosts.py \
  -k 'not io_max_throttles'"

echo "== with the io controller delegated by doctor's own fix, through systemd-run"
fix=$(runuser --login tester --command 'PYTHONPATH=/src/src:/src/site python3 -m mur_mcp doctor')
eval "$(sed -n 's/^ *fix: as root: \(.*\); then log in again$/\1/p' <<<"$fix")"
log_out
as_tester "" "tests/vm tests/host/test_limits.py tests/host/test_lifetime.py -k 'route or io_max or test_3 or outlives or killed'"

echo "== every guest test passed"
