#!/bin/bash
# Public projects' own test suites, in a plain shell and as jobs. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
export MUR_TEST_PROJECTS=${MUR_TEST_CACHE:-$HOME/.cache/mur-mcp-test}/projects-$(cksum <tests/projects/fetch.sh | cut -d' ' -f1)
[ -e "$MUR_TEST_PROJECTS/fetched" ] || tests/projects/fetch.sh "$MUR_TEST_PROJECTS"
exec .venv/bin/pytest -m projects --timeout 1200 tests/projects "${@:--n2}"
