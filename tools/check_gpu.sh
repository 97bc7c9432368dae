#!/usr/bin/env bash
# Compare the GPU's results with the CPU's, then time it. Downloads nothing, and gives up after
# eight minutes. Arguments go to tools/benchmark.py.
set -euo pipefail
cd "$(dirname "$0")/.."

python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch finds no GPU')"
export HF_HUB_OFFLINE=1
timeout 230 python -m pytest -q -m cuda tests/captioning/test_cuda.py
timeout 230 python tools/benchmark.py --device cuda --precision bf16 "$@"
