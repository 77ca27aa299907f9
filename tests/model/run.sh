#!/bin/bash
# Tests against llama.cpp serving SmolLM2-360M-Instruct (Hugging Face, Apache-2.0). Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
cache=${MUR_TEST_CACHE:-$HOME/.cache/mur-mcp-test}
[ -x "$cache/llama/bin/llama-server" ] || micromamba create -q -y -p "$cache/llama" -c conda-forge 'llama.cpp=9222=cpu*'
if [ ! -e "$cache/smollm2.gguf" ]; then
  .venv/bin/python -m venv "$cache/convert"
  "$cache/convert/bin/pip" install --quiet gguf huggingface_hub ml_dtypes safetensors
  "$cache/convert/bin/python" tests/model/convert.py HuggingFaceTB/SmolLM2-360M-Instruct "$cache/partial.gguf"
  mv "$cache/partial.gguf" "$cache/smollm2.gguf"
fi
if [ ! -x "$cache/time-server/bin/mcp-server-time" ]; then
  .venv/bin/python -m venv "$cache/time-server"
  "$cache/time-server/bin/pip" install --quiet mcp-server-time==2026.10.19
fi
MUR_TEST_CACHE=$cache exec .venv/bin/pytest -m model tests/model --timeout 600 "$@"
