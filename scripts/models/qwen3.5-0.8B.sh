MODEL_ARGS=(
   --num-layers 24
   --hidden-size 1024
   --ffn-hidden-size 3584
   --num-attention-heads 8
   --group-query-attention
   --num-query-groups 2
   --kv-channels 256
   --vocab-size 248320
   --swiglu
   --disable-bias-linear
   --qk-layernorm
   --attention-output-gate
   --normalization RMSNorm
   --apply-layernorm-1p
   --norm-epsilon 1e-06
   --position-embedding-type rope
   --rotary-base 10000000
   --rotary-percent 0.25
)
