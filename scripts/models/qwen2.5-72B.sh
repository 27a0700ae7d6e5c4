# No --norm-epsilon: the base and Instruct checkpoints differ in it.
MODEL_ARGS=(
   --num-layers 80
   --hidden-size 8192
   --ffn-hidden-size 29568
   --num-attention-heads 64
   --group-query-attention
   --num-query-groups 8
   --kv-channels 128
   --vocab-size 152064
   --untie-embeddings-and-output-weights
   --swiglu
   --disable-bias-linear
   --add-qkv-bias
   --normalization RMSNorm
   --position-embedding-type rope
   --rotary-base 1000000
)
