#!/bin/bash
# GRPO on Qwen3-8B. A trainer of TP 2 x DP 4 and four engines of TP 2 take turns on one node's eight GPUs.
#   DATA=math.jsonl scripts/recipes/eight-gpus.sh [more flags, which win]
set -euo pipefail
ROOT=$(cd "$(dirname "$0")/../.." && pwd)
PYTHON=${PYTHON:-$(command -v "$ROOT/.venv/bin/python" || echo python)}
source "$ROOT/scripts/models/qwen3-8B.sh"
: "${DATA:?set DATA to a JSONL or Parquet file with the columns prompt and label}"
OUT=${OUT:-runs/qwen3-8B}

exec "$PYTHON" "$ROOT/train.py" "${MODEL_ARGS[@]}" \
    --hf-checkpoint "${MODEL:-Qwen/Qwen3-8B}" \
    --run-dir "$OUT" --load "$OUT/checkpoints" --save "$OUT/checkpoints" --save-hf "$OUT/model" \
    --save-interval 20 --keep-last-checkpoints 2 --async-save \
    --prompt-data "$DATA" --input-key prompt --label-key label --apply-chat-template --rollout-shuffle \
    --rm-type math --num-rollout 1000 --rollout-batch-size 32 --n-samples-per-prompt 8 \
    --rollout-max-response-len 8192 \
    --lr 1e-6 --eps-clip-high 0.28 \
    --device cuda --colocate --actor-num-gpus-per-node 8 --rollout-num-gpus-per-engine 2 \
    --tensor-model-parallel-size 2 --sequence-parallel --recompute-granularity full \
    --max-tokens-per-gpu 16384 \
    "$@"
