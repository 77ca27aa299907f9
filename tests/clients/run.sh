#!/bin/bash
# The real agent CLIs against a scripted model. Needs micromamba, unshare and ip. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
cache=${MUR_TEST_CACHE:-$HOME/.cache/mur-mcp-test}
pinned=(@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 @google/gemini-cli@0.72.0 opencode-ai@1.19.5)

# With loopback alone, an empty environment and a scratch home, no CLI can reach a service or a login.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
offline() {
  local as_root=()
  ((EUID == 0)) || as_root=(--map-root-user)
  unshare --net "${as_root[@]}" sh -c 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"' sh \
    env -i HOME="$scratch" PATH="$cache/clis/node_modules/.bin:$cache/node22/bin:/usr/bin:/bin" \
    MUR_TEST_NO_SKIPS="${MUR_TEST_NO_SKIPS:-}" "$@" </dev/null
}

[ -x "$cache/node22/bin/node" ] || micromamba create -q -y -p "$cache/node22" -c conda-forge nodejs=22
if [ "$(cat "$cache/clis/pinned" 2>/dev/null)" != "${pinned[*]}" ]; then
  PATH=$cache/node22/bin:$PATH npm install --silent --ignore-scripts --prefix "$cache/clis" "${pinned[@]}"
  # These put each package's native program in place.
  offline node "$cache/clis/node_modules/@anthropic-ai/claude-code/install.cjs"
  offline node "$cache/clis/node_modules/opencode-ai/postinstall.mjs"
  echo "${pinned[*]}" >"$cache/clis/pinned"
fi
offline .venv/bin/pytest -m clients --timeout 600 "${@:-tests/clients}"
