MODEL_ARGS=(
   --num-layers 60
   --hidden-size 5376
   --ffn-hidden-size 21504
   --num-attention-heads 32
   --group-query-attention
   --num-query-groups 16
   --kv-channels 256
   --vocab-size 262144
   --disable-bias-linear
   --qk-layernorm
   --normalization RMSNorm
   --post-self-attn-layernorm
   --post-mlp-layernorm
   --norm-epsilon 1e-06
   --position-embedding-type rope
   --rotary-base 10000
)
