#!/bin/bash
# Tests with other projects' tools. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
cache=${MUR_TEST_CACHE:-$HOME/.cache/mur-mcp-test}
# The conformance suite crashes on Node 20.
[ -x "$cache/node22/bin/node" ] || micromamba create -q -y -p "$cache/node22" -c conda-forge nodejs=22
[ -x "$cache/installers/bin/pipx" ] || {
  .venv/bin/python -m venv "$cache/installers"
  "$cache/installers/bin/pip" install --quiet pipx==1.21.8 uv==0.13.15
}
# Reftables need git 2.45.
[ -x "$cache/git/bin/git" ] || micromamba create -q -y -p "$cache/git" -c conda-forge 'git>=2.45'
[ -x "$cache/mise/bin/mise" ] || micromamba create -q -y -p "$cache/mise" -c conda-forge mise
export PATH=$cache/node22/bin:$cache/npm/node_modules/.bin:$PATH:$cache/installers/bin:$cache/mise/bin
npm install --silent --ignore-scripts --prefix "$cache/npm" \
  @modelcontextprotocol/inspector@2.12.0 @modelcontextprotocol/conformance@0.2.0-alpha.12
PATH=$cache/git/bin:$PATH .venv/bin/pytest -m interop tests/interop --timeout 600 -n 2 --dist loadfile
# Users are not root, and PostgreSQL and Chromium with its own sandbox refuse to run as root.
.venv/bin/python tests/support/as_user.py \
  .venv/bin/python -m pytest -p no:cacheprovider -m 'interop or soak' --timeout 600 -n 2 \
  tests/interop/test_{ordinary_work,users_tools}.py tests/workspace/test_killed_merges.py
