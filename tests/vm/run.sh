#!/bin/bash
# Runs the host-limit tests in a QEMU guest with systemd and cgroup v2. It has no network and keeps nothing.
set -euo pipefail
cd "$(dirname "$0")/../.."
image=${MUR_TEST_CACHE:-$HOME/.cache/mur-mcp-test}/vm-$(cat tests/vm/{build.sh,tests.service} | cksum | cut -d' ' -f1)
[ -e "$image/built" ] || tests/vm/build.sh "$image"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The checkout and its dependencies go on a disk of their own, compiled, since emulation makes imports slow.
mkdir "$scratch/src"
cp -r src tests capsules pyproject.toml "$scratch/src"
dependencies=$(.venv/bin/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])')
# shellcheck disable=SC2086
.venv/bin/pip install --quiet --target "$scratch/src/site" --python-version 3.11 --only-binary :all: \
  -c constraints.txt $dependencies pytest pytest-timeout
.venv/bin/python -m compileall -qq "$scratch/src" || true
chmod -R a+rX "$scratch/src"
mke2fs -q -t ext4 -d "$scratch/src" "$scratch/src.img" 600M

# One CPU: with more, QEMU before 8.1 can run a stale translation of code that the kernel is patching, and the
# guest panics with "Oops: int3". Setting the first cpu.max, or clearing the last, patches the scheduler.
timeout 3000 qemu-system-x86_64 -accel tcg -cpu Nehalem -smp 1 -m 2048 -nodefaults -nic none -display none -no-reboot \
  -serial stdio -kernel "$image/kernel" -initrd "$image/initrd" \
  -append "console=ttyS0 loglevel=1 systemd.show_status=no panic=-1 mitigations=off no_timer_check systemd.unit=tests.service" \
  -drive "file=$image/root.img,format=raw,if=virtio,snapshot=on" \
  -drive "file=$scratch/src.img,format=raw,if=virtio,readonly=on" </dev/null | tee "$scratch/console"
grep -q "== every guest test passed" "$scratch/console"
! grep -q SKIPPED "$scratch/console"
