#!/usr/bin/env bash
# GRPO on GSM8K, with evaluation, checkpoints and an export. Further flags are passed on, and win.
set -euo pipefail
HERE=$(dirname "$(realpath "$0")")
PYTHON=${PYTHON:-python}
MODEL=${MODEL:-Qwen/Qwen2.5-0.5B-Instruct}
OUT=${OUT:-runs/gsm8k}
GSM8K=${GSM8K:?set GSM8K to the folder that holds train.jsonl and test.jsonl; see README.md}

"$PYTHON" "$HERE/prepare.py" "$GSM8K" "$OUT/data"
exec "$PYTHON" -m slimerl train \
    --hf-checkpoint "$MODEL" \
    --prompt-data "$OUT/data/train.jsonl" --label-key label --apply-chat-template --rollout-shuffle \
    --eval-prompt-data gsm8k "$OUT/data/test.jsonl" --eval-interval 20 --eval-temperature 0 \
    --rm-type boxed_math \
    --num-rollout 200 --rollout-batch-size 32 --n-samples-per-prompt 8 \
    --rollout-max-response-len 512 --rollout-max-context-len 1024 \
    --lr 1e-6 --lr-decay-style constant --eps-clip-high 0.28 \
    --load "$OUT/checkpoints" --save "$OUT/checkpoints" --save-interval 20 --keep-last-checkpoints 2 \
    --save-hf "$OUT/model" --run-dir "$OUT" \
    "$@"
