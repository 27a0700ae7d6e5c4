# No --rotary-base: the 2507 checkpoints differ from the first ones in it.
MODEL_ARGS=(
   --num-layers 94
   --hidden-size 4096
   --ffn-hidden-size 12288
   --num-attention-heads 64
   --group-query-attention
   --num-query-groups 4
   --kv-channels 128
   --vocab-size 151936
   --untie-embeddings-and-output-weights
   --swiglu
   --disable-bias-linear
   --qk-layernorm
   --normalization RMSNorm
   --norm-epsilon 1e-06
   --position-embedding-type rope
   --num-experts 128
   --moe-ffn-hidden-size 1536
   --moe-router-topk 8
   --moe-router-score-function softmax
   --moe-layer-freq 1
)
