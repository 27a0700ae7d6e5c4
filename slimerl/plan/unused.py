"""Notes the options that have no effect, because the run lacks their reader or another option is not set.

Such an option is harmless. If ignoring an option would keep the run from training as its author meant,
`checks` refuses the option instead.
"""

from collections.abc import Iterator
from functools import cache

from slimerl.config.options import OPTIONS, SECTIONS, Config, flag
from slimerl.config.options.readers import Reader
from slimerl.plan.mode import Mode
from slimerl.plan.workload import Unused

PARSER_FLAGS = {"tool-call-parser", "reasoning-parser"}  # SGLang flags that our endpoint for agents reads too
WANDB_OPTIONS = tuple(name for name in OPTIONS if "wandb_" in name)
# The options of an evaluation that SFT reads too, for its validation loss.
VALIDATION_OPTIONS = (
    "eval_prompt_data",
    "eval_config",
    "eval_interval",
    "skip_eval_before_train",
    "eval_max_context_len",
    "eval_max_prompt_len",
    "eval_input_key",
    "eval_label_key",
    "eval_tool_key",
)
# The options on the left are read only if one of the options on the right is set.
UNUSED_WITHOUT = {
    ("save_interval", "async_save"): ("save", "save_hf"),
    ("keep_last_checkpoints", "save_retain_interval", "no_save_optim"): ("save",),
    ("finetune", "no_load_optim"): ("load",),
    ("mask_offpolicy_in_partial_rollout",): ("partial_rollout",),
    ("overlap_cpu_optimizer_d2h_h2d",): ("optimizer_cpu_offload",),
    ("mtp_loss_scaling_factor",): ("enable_mtp_training",),
    ("lr_warmup_init",): ("lr_warmup_iters", "lr_warmup_fraction"),
    WANDB_OPTIONS: ("use_wandb",),
}


def note_unused(mode: Mode, unused_by_plugins: tuple[Unused, ...]) -> None:
    """Make a note of each option that the user set and that this run does not read."""
    _note_missing_engines(mode)
    for unused in (*_unused_without_roles(mode), *_unused_without_options(mode.config), *unused_by_plugins):
        mode.notes.unused(unused.reason, unused.options)


@cache
def options_of(readers: Reader) -> tuple[str, ...]:
    """Return the options that go unread if the run lacks any of these readers."""
    names = []
    for name, option in OPTIONS.items():
        declared = [annotation for annotation in option.field.metadata if isinstance(annotation, Reader)]
        option_readers = declared[0] if declared else SECTIONS[option.section].read_by
        if option_readers & readers:
            names.append(name)
    return tuple(names)


def _note_missing_engines(mode: Mode) -> None:
    if mode.source != "engines":
        options = list(options_of(Reader.ENGINES | Reader.OWN_ENGINES))
        if mode.config.checkpoint.exports:
            options.remove("update_weight_buffer_size")  # it also sizes an export's files
        if mode.source == "supervised":
            options = [name for name in options if name not in VALIDATION_OPTIONS]
        mode.notes.unused("this mode has no engine", options)
    elif mode.external:
        mode.notes.unused("the engines are external", options_of(Reader.OWN_ENGINES))

    for_servers = set(mode.config.server_flags)
    if mode.external and mode.sets.has_agents:
        for_servers -= PARSER_FLAGS
    if for_servers and not mode.layout.engines:
        mode.notes.add("--sglang-* flags: not used, as this run starts no engine")


def _unused_without_roles(mode: Mode) -> Iterator[Unused]:
    if mode.source == "replay":
        yield Unused("this is a replay", options_of(Reader.PROMPTS | Reader.GENERATION))
    if mode.source == "supervised":
        yield Unused("nothing is sampled or scored", options_of(Reader.GENERATION | Reader.RESPONSES))
        if not mode.sets.has_evaluation:
            yield Unused("there is no --eval-prompt-data", VALIDATION_OPTIONS)
    if not mode.layout.trainer:
        yield Unused("this mode has no trainer", options_of(Reader.TRAINER))
    if not mode.may_offload_trainer:
        yield Unused("no GPU is taken in turns", ("offload", "offload_train", "offload_rollout"))
    elif not mode.takes_turns:
        yield Unused("no GPU is taken in turns", ("offload_rollout",))
    if mode.device == "cpu":
        yield Unused("there is no GPU", options_of(Reader.GPU))


def _unused_without_options(config: Config) -> Iterator[Unused]:
    changed = config.changed()
    for options, others in UNUSED_WITHOUT.items():
        if changed.isdisjoint(others):
            yield Unused(f"there is no {' or '.join(map(flag, others))}", options)

    if not config.debug.dry_run:
        yield Unused("this is no dry run", ("gpu", "gpu_memory", "host_memory"))
        if not config.cluster.auto_layout:
            yield Unused("no step is estimated", ("network_gbps", "mean_response_len"))

    optimizer = config.optimizer
    if optimizer.lr_decay_style == "constant":
        yield Unused("--lr-decay-style is not linear or cosine or inverse-square-root or WSD", ("min_lr",))
    if optimizer.lr_decay_style != "WSD":
        yield Unused("--lr-decay-style is not WSD", ("lr_wsd_decay_iters", "lr_wsd_decay_style"))
    if optimizer.lr_is_constant:
        yield Unused("the learning rate is constant", ("lr_decay_iters",))

    if config.parallel.recompute_granularity != "full":
        yield Unused("--recompute-granularity is not full", ("recompute_method", "recompute_num_layers"))
    if config.weights.update_weight_transport != "disk":
        disk_options = ("update_weight_disk_dir", "update_weight_disk_keep_files")
        yield Unused("--update-weight-transport is not disk", disk_options)
    if config.batch.num_rollout is not None:
        yield Unused("--num-rollout is given", ("num_epoch",))
