MODEL_ARGS=(
   --num-layers 34
   --hidden-size 2560
   --ffn-hidden-size 10240
   --num-attention-heads 8
   --group-query-attention
   --num-query-groups 4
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
