MODEL_ARGS=(
   --num-layers 126
   --hidden-size 16384
   --ffn-hidden-size 53248
   --num-attention-heads 128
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
