"""Refuses options that contradict each other, or that would reach no code."""

import re
from collections.abc import Iterator

from slimerl.config.architecture import Architecture
from slimerl.config.options import Config, flag
from slimerl.errors import UsageError

# An option, and those of which it needs one to have any effect.
NEEDS = {
    "save_interval": ("save", "save_hf"),
    "async_save": ("save",),
    "keep_last_checkpoints": ("save",),
    "no_save_optim": ("save",),
    "kl_loss_coef": ("use_kl_loss",),
    "ref_update_interval": ("use_kl_loss", "kl_coef"),
    "overlong_buffer_len": ("rollout_max_response_len",),
    "overlong_penalty": ("overlong_buffer_len",),
    "mask_offpolicy_in_partial_rollout": ("partial_rollout",),
    "max_filtered_groups": ("dynamic_sampling_filter_path",),
    "group_rm": ("custom_rm_path",),
    "opd_type": ("use_opd",),
    "opd_teacher_load": ("use_opd",),
    "opd_kl_coef": ("use_opd",),
    "use_opd": ("opd_teacher_load", "rm_url", "load_debug_rollout_data"),
    "tis_clip": ("use_tis", "custom_tis_function_path"),
    "tis_clip_low": ("use_tis", "custom_tis_function_path"),
    "overlap_cpu_optimizer_d2h_h2d": ("optimizer_cpu_offload",),
    "recompute_method": ("recompute_granularity",),
    "recompute_num_layers": ("recompute_granularity",),
    "eval_interval": ("eval_prompt_data", "eval_config", "eval_function_path", "rollout_function_path"),
    "num_epoch": ("prompt_data", "data_source_path"),
}
EXCLUDES = (
    ("debug_rollout_only", "debug_train_only"),
    ("debug_rollout_only", "load_debug_rollout_data"),
    ("use_tis", "use_rollout_logprobs"),
    ("kl_coef", "kl_loss_coef"),
    ("calculate_per_token_loss", "loss_normalizer_length"),
    ("use_routing_replay", "use_rollout_routing_replay"),
    ("use_routing_replay", "rollout_data_postprocess_path"),
    ("lr_warmup_iters", "lr_warmup_fraction"),
    ("eval_prompt_data", "eval_config"),
)
# An option, and the values that another must have for it to have any effect.
ONLY_WITH = {
    "critic_lr": ("advantage_estimator", "ppo"),
    "lambd": ("advantage_estimator", "ppo"),
    "value_clip": ("advantage_estimator", "ppo"),
    "num_critic_only_steps": ("advantage_estimator", "ppo"),
    "gamma": ("advantage_estimator", "ppo", "reinforce_plus_plus", "reinforce_plus_plus_baseline"),
    "lr_wsd_decay_iters": ("lr_decay_style", "WSD"),
    "lr_wsd_decay_style": ("lr_decay_style", "WSD"),
    "custom_loss_function_path": ("loss_type", "custom_loss"),
    "custom_tis_function_path": ("loss_type", "policy_loss"),
    "custom_pg_loss_reducer_function_path": ("loss_type", "policy_loss"),
    "use_tis": ("loss_type", "policy_loss"),
    "entropy_coef": ("loss_type", "policy_loss", "sft_loss"),
    "kl_loss_coef": ("loss_type", "policy_loss", "sft_loss"),
    "disable_compute_advantages_and_returns": ("loss_type", "sft_loss", "custom_loss"),
    "update_weight_disk_dir": ("update_weight_transport", "disk"),
    "update_weight_disk_keep_files": ("update_weight_transport", "disk"),
    "custom_update_weight_post_write_path": ("update_weight_transport", "disk"),
}


def check_options(config: Config, model: Architecture) -> None:
    for problem in _problems(config, model):
        raise UsageError(problem)


def _problems(config: Config, model: Architecture) -> Iterator[str]:
    values, changed = config.flat(), config.changed()
    for name, others in NEEDS.items():
        if name in changed and not changed.intersection(others):
            yield f"{flag(name)} needs {' or '.join(map(flag, others))}"
    for one, other in EXCLUDES:
        if {one, other} <= changed:
            yield f"{flag(one)} and {flag(other)} exclude each other"
    for name, (other, *allowed) in ONLY_WITH.items():
        if name in changed and values[other] not in allowed:
            yield f"{flag(name)} needs {flag(other)} {' or '.join(allowed)}"

    algorithm, optimizer, batch = config.algorithm, config.optimizer, config.batch
    if batch.num_rollout is None and batch.num_epoch is None:
        yield "--num-rollout or --num-epoch is required"
    if algorithm.loss_type == "custom_loss" and not config.plugins.custom_loss_function_path:
        yield "--loss-type custom_loss needs --custom-loss-function-path"
    if not algorithm.uses_advantages and (idle := changed & {"kl_coef", "use_opd", "advantage_estimator"}):
        yield f"{flag(idle.pop())} changes advantages, and this loss has none"
    if algorithm.eps_clip_c is not None and (
        algorithm.eps_clip_c <= 1 or algorithm.advantage_estimator == "cispo"
    ):
        yield "--eps-clip-c must be above 1, and does not apply to cispo"
    if algorithm.opd_type and (algorithm.opd_type == "megatron") != bool(algorithm.opd_teacher_load):
        yield "--opd-type megatron takes --opd-teacher-load, and --opd-type sglang takes --rm-url"
    if (algorithm.use_routing_replay or algorithm.use_rollout_routing_replay) and not model.experts:
        yield "routing replay needs a model with experts"
    if max(optimizer.min_lr, optimizer.lr_warmup_init) > min(
        optimizer.lr, optimizer.critic_lr or optimizer.lr
    ):
        yield "--min-lr and --lr-warmup-init cannot be above --lr or --critic-lr"
    if optimizer.lr_decay_style == "WSD" and not optimizer.lr_wsd_decay_iters:
        yield "--lr-decay-style WSD needs --lr-wsd-decay-iters"
    if config.sampling.rollout_top_k == 1 and config.sampling.rollout_temperature != 1:
        yield "--rollout-top-k 1 is greedy, so --rollout-temperature must stay 1"
    if (over := config.sampling.over_sampling_batch_size) and over < (batch.rollout_batch_size or 0):
        yield f"--over-sampling-batch-size {over} is below --rollout-batch-size {batch.rollout_batch_size}"
    if (context := config.sampling.rollout_max_context_len or 0) > longest_context(model):
        yield f"--rollout-max-context-len {context} is above the model's {longest_context(model)} positions"
    if (
        "{rollout_id}" not in (config.debug.save_debug_rollout_data or "{rollout_id}")
        and batch.num_rollout != 1
    ):
        yield "--save-debug-rollout-data must contain {rollout_id}, or each rollout would overwrite the last"
    addresses = config.engine.rollout_external_engine_addrs
    for address in addresses:
        if not re.fullmatch(r"(http://)?[\w.:\[\]-]+:\d{1,5}/?", address) or addresses.count(address) > 1:
            yield f"--rollout-external-engine-addrs takes each host:port once, but got {address!r}"


def longest_context(model: Architecture) -> int:
    scaling = model.rope_scaling
    if scaling.get("rope_type") not in ("yarn", "linear"):
        return model.max_positions
    stretched = scaling.get("original_max_position_embeddings", model.max_positions) * scaling["factor"]
    return max(model.max_positions, int(stretched))
