MODEL_ARGS=(
   --num-layers 62
   --hidden-size 5376
   --ffn-hidden-size 21504
   --num-attention-heads 32
   --group-query-attention
   --num-query-groups 16
   --kv-channels 128
   --vocab-size 262208
   --disable-bias-linear
   --qk-layernorm
   --normalization RMSNorm
   --apply-layernorm-1p
   --post-self-attn-layernorm
   --post-mlp-layernorm
   --norm-epsilon 1e-06
   --position-embedding-type rope
   --rotary-base 10000
)
