#!/bin/bash
# Installs the built wheel as users do. Needs micromamba. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
cache=${MUR_TEST_CACHE:-$HOME/.cache/mur-mcp-test}
[ -x "$cache/py314/bin/actionlint" ] || micromamba create -q -y -p "$cache/py314" -c conda-forge python=3.14 actionlint
[ -x "$cache/py311/bin/python" ] || micromamba create -q -y -p "$cache/py311" -c conda-forge python=3.11
[ -x "$cache/installers/bin/pipx" ] || {
  .venv/bin/python -m venv "$cache/installers"
  "$cache/installers/bin/pip" install --quiet pipx==1.21.8 uv==0.13.15
}
PATH=$PATH:$cache/installers/bin exec .venv/bin/pytest -m install --timeout 600 "$@"
