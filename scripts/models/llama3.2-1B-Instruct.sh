MODEL_ARGS=(
   --num-layers 16
   --hidden-size 2048
   --ffn-hidden-size 8192
   --num-attention-heads 32
   --group-query-attention
   --num-query-groups 8
   --kv-channels 64
   --vocab-size 128256
   --swiglu
   --disable-bias-linear
   --normalization RMSNorm
   --norm-epsilon 1e-05
   --position-embedding-type rope
   --rotary-base 500000
   --use-rope-scaling
   --rope-scaling-factor 32
)
