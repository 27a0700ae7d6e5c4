"""Refuses options that contradict each other or the model, whatever the run's mode and its machines.

An option that would have no effect is refused here if the run would then not train as its author meant.
A harmless option only gets a note, from `unused`.
"""

import re

from slimerl.config.architecture import Architecture
from slimerl.config.options import Config, flag
from slimerl.types.errors import UsageError

# Each option here requires at least one of the options beside it.
REQUIRES = {
    "kl_loss_coef": ("use_kl_loss",),
    "overlong_buffer_len": ("rollout_max_response_len",),
    "overlong_penalty": ("overlong_buffer_len",),
    "train_vision_tower": ("multimodal_keys",),
    "ckpt_step": ("load",),
    "save_retain_interval": ("save_interval",),
    "keep_best": ("save",),
    "keep_best_mode": ("keep_best",),
    "sft_data_min_reward": ("save_sft_data",),
    "lora_alpha": ("lora_rank",),
    "lora_target_modules": ("lora_rank",),
    "judge_model": ("judge_url",),
    "judge_template": ("judge_url",),
    "opd_type": ("use_opd",),
    "opd_teacher_load": ("use_opd",),
    "pure_distillation": ("use_opd",),
    "opd_kl_coef": ("use_opd",),
    "use_opd": ("opd_teacher_load", "rm_url", "load_debug_rollout_data", "debug_train_only"),
}
EXCLUDES = (
    ("debug_rollout_only", "debug_train_only"),
    ("debug_rollout_only", "load_debug_rollout_data"),
    ("deterministic", "partial_rollout"),
    ("lora_rank", "ref_update_interval"),
    ("lora_rank", "train_vision_tower"),
    ("lora_rank", "enable_mtp_training"),
    ("multimodal_keys", "use_opd"),
    ("multimodal_keys", "save_sft_data"),
    ("sglang_config", "rollout_external_engine_addrs"),
    ("kl_coef", "kl_loss_coef"),
    ("calculate_per_token_loss", "loss_normalizer_length"),
    ("use_routing_replay", "use_rollout_routing_replay"),
    ("lr_warmup_iters", "lr_warmup_fraction"),
    ("eval_prompt_data", "eval_config"),
    ("data_config", "prompt_data"),
    ("data_config", "disable_rollout_global_dataset"),
)
# An option, and the values of --loss-type under which it may be set.
LOSS_TYPES = {
    "use_rollout_logprobs": ("policy_loss", "custom_loss"),
    "entropy_coef": ("policy_loss", "sft_loss"),
    "kl_loss_coef": ("policy_loss", "sft_loss"),
    "disable_compute_advantages_and_returns": ("sft_loss", "custom_loss"),
}
CHANGE_ADVANTAGES = ("advantage_estimator", "kl_coef", "use_opd")
ENGINE_ADDRESS = re.compile(r"(http://)?[\w.:\[\]-]+:\d{1,5}/?")


def check_options(config: Config, model: Architecture) -> None:
    """Raise a UsageError for the first problem that is found."""
    changed = config.changed()
    _check_pairs(changed)
    _check_loss(config, changed)
    _check_rollouts(config)
    _check_schedule(config)
    _check_sampling(config, model)
    _check_model(config, model)
    _check_external_engines(config)


def _check_pairs(changed: set[str]) -> None:
    for name, others in REQUIRES.items():
        if name in changed and changed.isdisjoint(others):
            raise UsageError(f"{flag(name)} needs {' or '.join(map(flag, others))}")
    for one, other in EXCLUDES:
        if one in changed and other in changed:
            raise UsageError(f"{flag(one)} and {flag(other)} exclude each other")


def _check_loss(config: Config, changed: set[str]) -> None:
    algorithm = config.algorithm
    for name, allowed in LOSS_TYPES.items():
        if name in changed and algorithm.loss_type not in allowed:
            raise UsageError(f"{flag(name)} needs --loss-type {' or '.join(allowed)}")
    for name in CHANGE_ADVANTAGES:
        if name in changed and not algorithm.uses_advantages:
            raise UsageError(f"{flag(name)} changes advantages, and this loss has none")
    teacher_runs_in = "megatron" if algorithm.opd_teacher_load else "sglang"
    if algorithm.opd_type and algorithm.opd_type != teacher_runs_in:
        raise UsageError("--opd-type megatron takes --opd-teacher-load, and --opd-type sglang takes --rm-url")
    if algorithm.use_tis and algorithm.use_rollout_logprobs:
        raise UsageError("--use-tis and --use-rollout-logprobs exclude each other")
    if algorithm.use_tis and algorithm.loss_type != "policy_loss":
        raise UsageError("--use-tis needs --loss-type policy_loss")
    if algorithm.tis_clip_low > algorithm.tis_clip:
        raise UsageError("--tis-clip-low cannot be above --tis-clip")
    if (algorithm.overlong_buffer_len or 0) > (config.sampling.rollout_max_response_len or 0):
        raise UsageError("--overlong-buffer-len cannot be above --rollout-max-response-len")


def _check_rollouts(config: Config) -> None:
    batch = config.batch
    if batch.num_rollout is None and batch.num_epoch is None:
        raise UsageError("--num-rollout or --num-epoch is required")
    started = config.sampling.over_sampling_batch_size
    if started and started < (batch.rollout_batch_size or 0):
        raise UsageError(
            f"--over-sampling-batch-size {started} is below --rollout-batch-size {batch.rollout_batch_size}"
        )
    saves = config.checkpoint
    if (saves.save_retain_interval or 0) % (saves.save_interval or 1):
        raise UsageError("--save-retain-interval must be a multiple of --save-interval")
    dump = config.debug.save_debug_rollout_data
    if dump and "{rollout_id}" not in dump and batch.num_rollout != 1:
        raise UsageError(
            "--save-debug-rollout-data must contain {rollout_id}, or each rollout would overwrite the last"
        )


def _check_schedule(config: Config) -> None:
    optimizer = config.optimizer
    peaks = [lr for lr in (optimizer.lr, optimizer.critic_lr) if lr is not None]
    if max(optimizer.min_lr, optimizer.lr_warmup_init) > min(peaks):
        raise UsageError("--min-lr and --lr-warmup-init cannot be above --lr or --critic-lr")
    if optimizer.lr_decay_style == "WSD" and not optimizer.lr_wsd_decay_iters:
        raise UsageError("--lr-decay-style WSD needs --lr-wsd-decay-iters")


def _check_sampling(config: Config, model: Architecture) -> None:
    sampling = config.sampling
    if sampling.rollout_top_k == 1 and sampling.rollout_temperature != 1:
        raise UsageError("--rollout-top-k 1 is greedy, so --rollout-temperature must stay 1")
    context = sampling.rollout_max_context_len
    if context and context > model.longest_context:
        raise UsageError(
            f"--rollout-max-context-len {context} is above the model's {model.longest_context} positions"
        )
    for token in sampling.rollout_stop_token_ids:
        if token >= model.vocab:
            raise UsageError(
                f"--rollout-stop-token-ids {token} is outside the model's vocabulary of {model.vocab}"
            )


def _check_model(config: Config, model: Architecture) -> None:
    if config.algorithm.use_rollout_routing_replay and not model.experts:
        raise UsageError("--use-rollout-routing-replay needs a model with experts")
    if config.algorithm.use_routing_replay and not model.experts:
        raise UsageError("--use-routing-replay needs a model with experts")
    if config.data.multimodal_keys and not model.vision:
        if reason := model.quirks.why_text_only:
            raise UsageError(
                f"--multimodal-keys cannot work: {model.family} is trained on text, since {reason}"
            )
        raise UsageError(f"--multimodal-keys needs a model that takes images, which {model.family} does not")


def _check_external_engines(config: Config) -> None:
    addresses = config.engine.rollout_external_engine_addrs
    if addresses and config.model.train_vision_tower:
        raise UsageError(
            "--train-vision-tower needs engines of the run's own, since others keep the features of images"
        )
    for address in addresses:
        if not ENGINE_ADDRESS.fullmatch(address) or addresses.count(address) > 1:
            raise UsageError(
                f"--rollout-external-engine-addrs takes each host:port once, but got {address!r}"
            )
