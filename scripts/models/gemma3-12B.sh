MODEL_ARGS=(
   --num-layers 48
   --hidden-size 3840
   --ffn-hidden-size 15360
   --num-attention-heads 16
   --group-query-attention
   --num-query-groups 8
   --kv-channels 256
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
