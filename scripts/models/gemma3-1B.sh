MODEL_ARGS=(
   --num-layers 26
   --hidden-size 1152
   --ffn-hidden-size 6912
   --num-attention-heads 4
   --group-query-attention
   --num-query-groups 1
   --kv-channels 256
   --vocab-size 262144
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
