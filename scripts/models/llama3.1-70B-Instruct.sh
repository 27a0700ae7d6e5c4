MODEL_ARGS=(
   --num-layers 80
   --hidden-size 8192
   --ffn-hidden-size 28672
   --num-attention-heads 64
   --group-query-attention
   --num-query-groups 8
   --kv-channels 128
   --vocab-size 128256
   --untie-embeddings-and-output-weights
   --swiglu
   --disable-bias-linear
   --normalization RMSNorm
   --norm-epsilon 1e-05
   --position-embedding-type rope
   --rotary-base 500000
   --use-rope-scaling
   --rope-scaling-factor 8
)
