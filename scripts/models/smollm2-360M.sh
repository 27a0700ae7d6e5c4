MODEL_ARGS=(
   --num-layers 32
   --hidden-size 960
   --ffn-hidden-size 2560
   --num-attention-heads 15
   --group-query-attention
   --num-query-groups 5
   --kv-channels 64
   --vocab-size 49152
   --swiglu
   --disable-bias-linear
   --normalization RMSNorm
   --norm-epsilon 1e-05
   --position-embedding-type rope
   --rotary-base 100000
)
