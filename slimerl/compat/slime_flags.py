"""Holds the rules for flags that slime itself declares, or once did."""

from slimerl.compat.rules import (
    BuiltIn,
    Cancels,
    Copied,
    Differs,
    Ours,
    Refused,
    Renamed,
    RoleFile,
    Rows,
    StepOf,
    Unneeded,
)

ROLLOUTS = {
    "slime.rollout.sglang_rollout.generate_rollout": BuiltIn("that rollout is built in"),
    "slime.rollout.sft_rollout.generate_rollout": BuiltIn("SFT is built in", needs="loss-type sft_loss"),
    "slime.rollout.fully_async_rollout.generate_rollout_fully_async": BuiltIn(
        "train_async.py generates without pause, as far ahead as --max-weight-staleness allows"
    ),
}
DISTILLATION = "slime.rollout.on_policy_distillation"
TEACHER = BuiltIn("--use-opd --opd-type sglang asks the teacher at --rm-url itself", needs="use-opd")

CLUSTER: Rows = {
    ("train-backend",): Unneeded("Megatron is the one trainer", only=("megatron",)),
    ("distributed-backend",): Unneeded("ranks use NCCL on GPUs and gloo on a CPU", only=("nccl", "gloo")),
    ("release-train",): Unneeded("the trainer stays alive; --offload-train frees its GPU memory"),
    ("train-memory-margin-bytes",): Unneeded(
        "no margin is held back; --max-tokens-per-gpu bounds the memory"
    ),
    ("rollout-data-transport",): Unneeded("batches travel through Ray's object store"),
    ("use-fault-tolerance",): Unneeded("engines are always probed and restarted"),
    ("http-proxy", "use-distributed-post"): Unneeded(
        "the rollout manager sends each request to an engine itself"
    ),
    ("router-*", "sglang-router-policy", "use-slime-router"): Unneeded(
        "there is no router; the rollout manager picks each group's engine"
    ),
    ("slime-router-middleware-paths",): Refused("there is no router; use --custom-generate-function-path"),
    ("slime-router-*",): Unneeded("there is no router; the rollout manager picks each group's engine"),
    ("rollout-external",): Unneeded("--rollout-external-engine-addrs alone selects external engines"),
    ("prefill-num-servers",): Refused(
        "there is no prefill split; each engine does both prefill and decode, on --rollout-num-gpus"
    ),
    # SGLang has dropped these two.
    ("sglang-enable-ep-moe",): Copied("sglang-ep-size", value_of="rollout-num-gpus-per-engine"),
    ("sglang-enable-deepep-moe",): Renamed("sglang-moe-a2a-backend", "deepep"),
}

WEIGHT_UPDATES: Rows = {
    ("update-weights-interval",): Unneeded(
        "engines are updated after every rollout; --max-weight-staleness sets how far they may lag",
        only=("1",),
    ),
    ("update-weight-delta-encoding",): Unneeded("a delta always holds positions and their new values"),
    ("update-weight-delta-checksum",): Unneeded("engines always check a delta and its base"),
    ("update-weight-local-checkpoint-dir",): Unneeded("engines read straight from --update-weight-disk-dir"),
    ("megatron-to-hf-mode",): Unneeded("one table of weight names serves loading, updates and export"),
}

MODEL: Rows = {
    ("model-name",): Unneeded("the family is read from config.json"),
    ("padded-vocab-size",): Unneeded("the vocabulary is padded as TP requires, which changes no result"),
    ("allgather-cp",): Unneeded("how CP ranks divide the tokens changes no result"),
    ("qkv-format",): Unneeded("micro-batches are always packed"),
    ("ref-ckpt-step",): StepOf("ref-load"),
    ("opd-teacher-ckpt-step",): StepOf("opd-teacher-load"),
    ("megatron-config-path",): RoleFile("its lr for the actor and the critic becomes --lr and --critic-lr"),
    ("critic-lr",): Ours(),
    ("critic-num-nodes", "critic-num-gpus-per-node"): Unneeded("the critic shares the policy's GPUs"),
    ("critic-save",): Unneeded("the critic is saved with the policy, in --save"),
    ("critic-*",): Refused(
        "the critic shares the policy's ranks, options and checkpoint, except for --critic-lr"
    ),
    ("only-train-params-name-list", "freeze-params-name-list", "freeze-indexer"): Refused(
        "the whole language model is trained, or with --lora-rank only adapters"
    ),
    ("megatron-deepgemm-*",): Refused("use --fp8-format; importance weights correct for the engine"),
    ("true-on-policy-mode",): Refused("the engine has other kernels; importance weights correct for that"),
    ("qwen-gdn-backend",): Unneeded("the trainer has its own gated delta net, which shares prefixes"),
}

BATCHES: Rows = {
    ("balance-data", "balance-by-flops"): Unneeded("ranks and micro-batches are always balanced by work"),
    ("data-pad-size-multiplier",): Unneeded("a micro-batch is padded only as far as its layout requires"),
    ("log-probs-max-tokens-per-gpu",): Unneeded("every pass uses --max-tokens-per-gpu"),
    ("log-probs-chunk-size",): Ours(
        {"-1": BuiltIn("log-probs are always computed in chunks, of the default size")}
    ),
    ("recompute-loss-function",): Unneeded("the built-in losses never keep logits for the backward pass"),
    ("loss-mask-type",): Differs(
        "the SFT mask follows the model's own chat template, so neither the newline after a turn nor "
        "reasoning that the template drops from earlier turns is trained"
    ),
    ("use-dynamic-global-batch-size",): Cancels(
        ("global-batch-size", "num-steps-per-rollout"), "a rollout of any size is one step"
    ),
    ("disable-rollout-trim-samples",): Unneeded("no sample is trimmed to fit a batch size"),
    ("eval-min-new-tokens",): Refused("set min_new_tokens in --eval-config"),
}

ALGORITHM: Rows = {
    ("keep-old-actor",): Refused("one copy of the policy is kept; importance weights correct stale samples"),
    ("use-unbiased-kl",): Refused(
        "the KL loss is not weighted by the ratio; use --custom-loss-function-path"
    ),
    ("use-opsm", "opsm-delta"): Refused("mask drifted sequences with --custom-tis-function-path"),
    ("get-mismatch-metrics",): Unneeded(
        "the log-prob gap is always logged, and a --custom-tis-function-path always runs"
    ),
    ("use-rollout-entropy",): Unneeded("the entropy is logged as train/entropy_loss"),
    ("reset-optimizer-states", "use-stateless-adam"): Refused(
        "Adam keeps its moments; --optimizer-cpu-offload takes them off the GPU"
    ),
}

PLUGINS: Rows = {
    ("rollout-function-path",): Ours(ROLLOUTS),
    ("eval-function-path",): Ours(ROLLOUTS, follows="rollout-function-path"),
    ("data-source-path",): Ours(
        {"slime.rollout.data_source.RolloutDataSourceWithBuffer": BuiltIn("that data source is built in")}
    ),
    ("custom-generate-function-path",): Ours(
        {
            "slime.rollout.sglang_streaming_rollout.generate_streaming": BuiltIn(
                "an aborted request keeps its tokens"
            )
        }
    ),
    ("custom-rm-path",): Ours(
        {f"{DISTILLATION}.reward_func": TEACHER},
        follows="custom-reward-post-process-path",
        goes_with=(f"{DISTILLATION}.post_process_rewards",),
    ),
    ("custom-reward-post-process-path",): Ours(
        {
            f"{DISTILLATION}.post_process_rewards": BuiltIn(
                "every reward is 0", needs="use-opd", sets="pure-distillation"
            )
        }
    ),
    ("rollout-sample-hook-path",): Refused(
        "edit the sample in --custom-generate-function-path or --custom-rm-path"
    ),
    ("custom-model-provider-path",): Refused(
        "the model is built from config.json; add a family for another one"
    ),
    (
        "rollout-buffer-url",
        "fetch-trajectory-retry-times",
        "min-batch-collection-ratio",
        "rollout-task-type",
    ): Refused("only a plug-in reads it; put it in the file that --custom-config-path names"),
}

TRACKING: Rows = {
    ("tb-project-name", "tb-experiment-name"): Unneeded("TensorBoard's events go into --run-dir"),
    ("wandb-always-use-train-step",): Unneeded("each metric is plotted over its own step"),
    ("log-reward-category", "log-correct-samples"): Unneeded(
        "training is the same without these metrics; --custom-rollout-log-function-path can add them"
    ),
    ("dump-details",): Renamed(
        "save-debug-rollout-data",
        "VALUE/rollout_data/{rollout_id}.pt",
        remark="train_data/ and tokenizer/ are not written",
    ),
    ("save-debug-train-data",): Refused(
        "use --save-debug-rollout-data, or save the train dict in --rollout-data-postprocess-path"
    ),
    ("load-debug-rollout-data-subsample",): Refused(
        "a replay trains on whole dumps; record a smaller rollout"
    ),
    ("load-forge-rollout-data",): Refused("use --load-debug-rollout-data, which starts no engine"),
    ("profile-target",): Renamed("profile", None, remark="the trace covers one optimizer step"),
    ("record-memory-history", "memory-snapshot-dir", "memory-snapshot-num-steps", "memory-recorder"): Refused(
        "use --profile, or start torch's memory history in --custom-megatron-init-path"
    ),
    ("ci-train-rollout-logprob-abs-diff-threshold",): Renamed("max-logprob-gap"),
    ("ci-test", "ci-disable-kl-checker"): Unneeded(
        "every run checks the log-prob gap against --max-logprob-gap"
    ),
    ("ci-metric-checker-*",): Refused("check the run's metrics.jsonl instead"),
}

TOPICS = {
    "Cluster and engines": CLUSTER,
    "Weight updates": WEIGHT_UPDATES,
    "Model and checkpoints": MODEL,
    "Batches": BATCHES,
    "Algorithm": ALGORITHM,
    "Plug-ins": PLUGINS,
    "Tracking and debugging": TRACKING,
}
