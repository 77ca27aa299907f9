#!/bin/bash
# Lints and type-checks the page, then drives it in the Chromium on PATH. Needs Node 20 and npm.
# Arguments go to pytest. With FIX=1 the lint also formats and mends what it can.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=${MUR_TEST_CACHE:-$HOME/.cache/mur-mcp-test}/page
npm install --silent --ignore-scripts --save-exact --prefix "$tools" \
  @biomejs/biome@2.6.11 typescript@7.1.2 esbuild@0.28.2 zod@4.6.7 \
  @modelcontextprotocol/ext-apps@2.2.0 @modelcontextprotocol/client@2.6.0 @modelcontextprotocol/core@2.6.0
export PATH=$tools/node_modules/.bin:$PATH NODE_PATH=$tools/node_modules
biome check ${FIX:+--write} --error-on-warnings --config-path tests/page/lint.json \
  src/mur_mcp/page/static tests/page/host.js
.venv/bin/python -m tests.page.declarations > tests/page/shapes.d.ts
tsc --checkJs --project tests/page
exec .venv/bin/pytest -m page "${@:-tests/page}"
