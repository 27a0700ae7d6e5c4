"""Holds the rules for the Megatron flags that slime's scripts pass."""

from slimerl.compat.rules import BuiltIn, Differs, LayerCode, Ours, Refused, Renamed, Rows, Unneeded

SPECS = LayerCode(
    known=(
        "slime_plugins.models.gemma4",
        "slime_plugins.models.glm4",
        "slime_plugins.models.gpt_oss",
        "slime_plugins.models.minimax_m2",
        "slime_plugins.models.nemotron_h",
        "slime_plugins.models.qwen3_5",
        "slime_plugins.models.qwen3_5_vl",
        "slime_plugins.models.qwen3_next",
    ),
    refused={
        "slime_plugins.models.glm5.glm5": "it builds sparse attention, which the trainer does not compute"
    },
)

TRAINING: Rows = {
    ("bf16",): Unneeded("training is in bf16 on a GPU and in fp32 on a CPU"),
    ("fp16",): Refused("training is in bf16 on a GPU and in fp32 on a CPU; leave it out"),
    ("fp8-param-gather",): Refused("weights stay in bf16, and are cast for each product; leave it out"),
    ("fp8-amax-*", "fp8-margin", "fp8-interval"): Unneeded(
        "a scale comes from the tensor itself, not from a history"
    ),
    ("optimizer",): Unneeded("the optimizer is AdamW", only=("adam",)),
    ("use-distributed-optimizer",): Unneeded("the optimizer is always distributed"),
    ("use-precision-aware-optimizer",): Unneeded("the optimizer's state is always in fp32"),
    ("exp-avg-dtype", "exp-avg-sq-dtype", "main-grads-dtype", "main-params-dtype"): Unneeded(
        "the optimizer's state is always in fp32", only=("fp32",)
    ),
    ("accumulate-allreduce-grads-in-fp32",): Unneeded("gradients are always accumulated in fp32"),
    ("grad-reduce-in-bf16",): Differs("gradients are accumulated and summed in fp32"),
    (
        "overlap-grad-reduce",
        "overlap-param-gather",
        "tp-comm-overlap",
        "cp-comm-type",
        "ddp-bucket-size",
    ): Unneeded("how ranks communicate changes no result"),
    ("optimizer-offload-fraction",): Unneeded(
        "--optimizer-cpu-offload moves the whole optimizer", only=("1",)
    ),
    ("no-pin-cpu-grads", "no-pin-cpu-params", "use-torch-optimizer-for-cpu-offload"): Unneeded(
        "how the optimizer runs on the host changes no result"
    ),
    ("no-check-for-nan-in-loss-and-grad",): Unneeded("the check for a non-finite gradient stays on"),
    ("deterministic-mode",): Unneeded("it is --deterministic that makes a whole run repeat"),
    ("attention-dropout",): Unneeded("attention has no dropout", only=("0",)),
    ("attention-backend",): Ours(
        dict.fromkeys(("auto", "flash", "unfused", "local"), BuiltIn("the trainer chooses its own kernels"))
    ),
    ("use-flash-attn",): Unneeded("the trainer chooses its own kernels"),
    ("attention-softmax-in-fp32",): Unneeded("attention's softmax is always in fp32"),
    (
        "no-gradient-accumulation-fusion",
        "no-masked-softmax-fusion",
        "no-rope-fusion",
        "no-bias-dropout-fusion",
        "no-bias-gelu-fusion",
        "no-bias-swiglu-fusion",
        "no-persist-layer-norm",
        "use-fused-weighted-squared-relu",
        "cross-entropy-loss-fusion",
        "cross-entropy-fusion-impl",
    ): Unneeded("the trainer chooses its own kernels"),
    ("recompute-activations",): Renamed("recompute-granularity", "selective"),
    ("recompute-modules", "moe-layer-recompute"): Unneeded(
        "norms and SwiGLU are always recomputed; --recompute-granularity full saves more memory"
    ),
    ("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"): Refused(
        "there are no virtual stages; use --pipeline-model-parallel-size alone"
    ),
    ("pipeline-model-parallel-layout",): Refused(
        "for uneven stages, use --decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers"
    ),
    ("spec",): SPECS,
    ("seq-length",): Unneeded("sequences have any length up to --rollout-max-context-len"),
    ("make-vocab-size-divisible-by",): Unneeded(
        "the vocabulary is padded as TP requires, which changes no result"
    ),
    ("enable-experimental",): Unneeded("no experimental part of Megatron is used"),
    ("use-mcore-models",): Unneeded("the model is always Megatron Core's"),
    ("tokenizer-type", "tokenizer-model"): Unneeded(
        "the tokenizer is that of --hf-checkpoint, as in slime's rollouts"
    ),
    ("trust-remote-code",): Unneeded("no code of a checkpoint is run"),
    ("init-method-std", "use-cpu-initialization", "no-initialization"): Unneeded(
        "the policy's weights are all loaded"
    ),
    ("train-iters", "eval-iters", "num-workers"): Unneeded(
        "they are for Megatron's own loop, which slime does not run either"
    ),
    ("manual-gc", "manual-gc-interval", "empty-unused-memory-level"): Unneeded(
        "when memory is freed changes no result"
    ),
}

CHECKPOINTS: Rows = {
    ("ckpt-format",): Unneeded("checkpoints are in Megatron's distributed format", only=("torch_dist",)),
    (
        "auto-detect-ckpt-format",
        "use-dist-ckpt",
        "use-persistent-ckpt-worker",
        "ckpt-assume-constant-structure",
        "ckpt-fully-parallel-*",
        "no-ckpt-fully-parallel-save",
        "dist-ckpt-optim-fully-reshardable",
        "distrib-optim-fully-reshardable-mem-efficient",
        "dist-ckpt-save-pre-mcore-014",
    ): Unneeded("all ranks write and read a checkpoint, and it resumes in any layout"),
    ("no-load-rng", "no-save-rng"): Unneeded("the ranks are seeded from the step's number"),
    ("override-opt-param-scheduler",): Unneeded(
        "the learning rate always follows from the flags and the step's number"
    ),
    ("use-checkpoint-opt-param-scheduler",): Differs(
        "the learning rate follows from the flags and the step's number, so give the flags of the saved run"
    ),
}

LOGGING: Rows = {
    (
        "log-interval",
        "log-throughput",
        "log-progress",
        "log-params-norm",
        "log-device-memory-used",
        "log-memory-to-tensorboard",
        "log-timers-to-tensorboard",
        "tensorboard-log-interval",
        "moe-per-layer-logging",
    ): Unneeded("they are for Megatron's own log; every step's metrics go to the run's trackers"),
    ("tensorboard-dir",): Unneeded("TensorBoard's events go into --run-dir"),
    ("wandb-exp-name", "wandb-entity", "wandb-save-dir"): Unneeded(
        "they are for Megatron's own log; use --wandb-group, --wandb-team and --wandb-dir"
    ),
}

EXPERTS: Rows = {
    ("moe-token-dispatcher-type",): Ours(
        dict.fromkeys(("allgather", ""), BuiltIn("tokens reach their experts by DeepEP or by all-to-all"))
    ),
    ("moe-enable-deepep",): Renamed("moe-token-dispatcher-type", "flex"),
    ("moe-flex-dispatcher-backend",): Unneeded("the flex dispatcher always uses DeepEP", only=("deepep",)),
    ("moe-grouped-gemm",): Unneeded("experts always use grouped matrix products on a GPU"),
    ("moe-permute-fusion", "moe-router-fusion", "moe-deepep-num-sms"): Unneeded(
        "the trainer chooses its own kernels"
    ),
    ("moe-router-dtype",): Unneeded("the router is always in fp32"),
    ("moe-token-drop-policy",): Unneeded("no token is dropped"),
    ("moe-expert-capacity-factor",): Refused("no token is dropped, as in the engines; leave it out"),
    ("moe-aux-loss-coeff", "moe-z-loss-coeff"): Unneeded(
        "there is no router loss, since it would depend on how a batch is split", only=("0",)
    ),
    ("moe-router-load-balancing-type",): Unneeded(
        "the router is not balanced", only=("none", "aux_loss", "seq_aux_loss", "global_aux_loss")
    ),
    ("moe-router-bias-update-rate",): Unneeded("the router's expert bias never moves", only=("0",)),
    ("moe-shared-expert-overlap",): Unneeded("when ranks communicate changes no result"),
}

TOPICS = {
    "Megatron: training": TRAINING,
    "Megatron: experts": EXPERTS,
    "Megatron: checkpoints": CHECKPOINTS,
    "Megatron: logging": LOGGING,
}
