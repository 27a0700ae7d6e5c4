#!/bin/bash
# GRPO on Qwen3-1.7B. The trainer and one engine take turns on one GPU.
#   DATA=math.jsonl scripts/recipes/one-gpu.sh [more flags, which win]
set -euo pipefail
ROOT=$(cd "$(dirname "$0")/../.." && pwd)
PYTHON=${PYTHON:-$(command -v "$ROOT/.venv/bin/python" || echo python)}
source "$ROOT/scripts/models/qwen3-1.7B.sh"
: "${DATA:?set DATA to a JSONL or Parquet file with the columns prompt and label}"
OUT=${OUT:-runs/qwen3-1.7B}

exec "$PYTHON" "$ROOT/train.py" "${MODEL_ARGS[@]}" \
    --hf-checkpoint "${MODEL:-Qwen/Qwen3-1.7B}" \
    --run-dir "$OUT" --load "$OUT/checkpoints" --save "$OUT/checkpoints" --save-hf "$OUT/model" \
    --save-interval 20 --keep-last-checkpoints 2 \
    --prompt-data "$DATA" --input-key prompt --label-key label --apply-chat-template --rollout-shuffle \
    --rm-type math --num-rollout 200 --rollout-batch-size 16 --n-samples-per-prompt 8 \
    --rollout-max-response-len 4096 \
    --lr 1e-6 --eps-clip-high 0.28 \
    --device cuda --colocate --actor-num-gpus-per-node 1 \
    "$@"
