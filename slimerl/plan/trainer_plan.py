"""The part of planning that decides what the trainer holds and computes."""

from dataclasses import replace

from slimerl.config.options import Config
from slimerl.config.options.training import BatchOptions, ParallelOptions
from slimerl.plan import sizing
from slimerl.plan.expert_dispatch import uses_deep_ep
from slimerl.plan.fp8_engines import has_fp8_cache, has_fp8_engines
from slimerl.plan.lora_plan import plan_lora
from slimerl.plan.mode import Mode
from slimerl.plan.model_split import (
    check_first_stage,
    check_split,
    lockstep_ranks,
    shorter_or_longer_ends,
    stage_layers,
)
from slimerl.plan.mtp_plan import trains_mtp
from slimerl.plan.plan import Packing, ProcessSettings, TrainerPlan
from slimerl.plan.process_settings import trainer_settings
from slimerl.types.errors import UsageError

DEFAULT_GAP = {"cpu": 0.005, "cuda": 0.2}
FP8_GAP = 0.4
DEFAULT_RESTARTS = 2
CUDNN_HEAD_DIMS = (64, 128)


def plan_trainer(mode: Mode) -> TrainerPlan:
    """Return the trainer's plan, and note each speed-up that the run has to do without."""
    config = mode.config
    slots = mode.layout.trainer
    parallel = _parallel(mode)
    ranks_per_copy = (
        parallel.tensor_model_parallel_size
        * parallel.pipeline_model_parallel_size
        * parallel.context_parallel_size
    )
    transformer_engine = _uses_transformer_engine(mode)
    if config.model.ref_load:
        mode.notes.add("a run with no checkpoint to resume starts from the weights of --ref-load")
    trainer = TrainerPlan(
        slots=slots,
        parallel=parallel,
        data_parallel=len(slots) // ranks_per_copy,
        max_logprob_gap=_max_logprob_gap(mode),
        packing=_packing(mode, parallel),
        whole_sequences=mode.needs.whole_sequences,
        steps_per_rollout=_steps_per_rollout(config.batch),
        skip_zero_advantages=_skips_zero_advantages(mode),
        head_start=_has_head_start(mode),
        old_policy_from=_old_policy_from(mode),
        reference=_has_reference(mode),
        critic=mode.needs.critic,
        teacher=bool(config.algorithm.opd_teacher_load),
        offload=False,
        keep_host_buffers=not config.cluster.disable_weights_backuper,
        optimizer_on_host=config.optimizer.optimizer_cpu_offload and mode.device == "cuda",
        max_restarts=_max_restarts(config),
        process=ProcessSettings({}),
        transformer_engine=transformer_engine,
        cudnn_attention=_uses_cudnn(mode),
        deep_ep=uses_deep_ep(mode, parallel),
        fp8=config.model.fp8_format,
        vision_tower=_holds_vision_tower(mode),
        trains_vision_tower=mode.config.model.train_vision_tower,
        mtp=trains_mtp(mode),
        lora=plan_lora(mode),
    )
    if trainer.steps_per_rollout == 1:
        mode.notes.unused("a rollout has no later step", ["use_routing_replay"])
    _check_fp8(mode, trainer)
    return _fitted_to_the_gpu(mode, trainer)


def _fitted_to_the_gpu(mode: Mode, trainer: TrainerPlan) -> TrainerPlan:
    """Make the choices that need the memory estimate, which in turn needs the rest of the trainer's plan."""
    lora = trainer.lora
    if lora and not lora.merges and sizing.engine_weights_can_stay(mode, trainer):
        trainer = replace(trainer, lora=replace(lora, base_stays=True))
    trainer = sizing.with_largest_micro_batch(mode, trainer)
    trainer = _with_room_for_long_prefixes(mode, trainer)
    offload = sizing.offloads_trainer(mode, trainer)
    if not offload:
        mode.notes.unused("no host copy is kept without offloading", ["disable_weights_backuper"])
    return replace(trainer, offload=offload, process=trainer_settings(mode, offload))


def _with_room_for_long_prefixes(mode: Mode, trainer: TrainerPlan) -> TrainerPlan:
    """Let a micro-batch with a long shared prefix grow into the memory that is still free."""
    packing = replace(trainer.packing, tokens_that_fit=sizing.tokens_that_fit(mode, trainer))
    most = packing.most_tokens(mode.longest_sample, mode.longest_prompt)
    if mode.sets.multi_turn and most > max(packing.max_tokens, mode.longest_sample):
        mode.notes.add(f"a micro-batch may hold up to {most} tokens, if its samples share a long history")
    return replace(trainer, packing=packing)


def _parallel(mode: Mode) -> ParallelOptions:
    """Return the parallel options as the ranks apply them, with those that do not apply reset."""
    parallel = mode.config.parallel
    notes = mode.notes
    applied: dict[str, object] = {}
    if parallel.tensor_model_parallel_size == 1:
        notes.unused("the TP size is 1", ["sequence_parallel"])
        applied["sequence_parallel"] = False
    elif mode.model.experts and not parallel.sequence_parallel:
        notes.add("sequence parallelism is on: experts need it under TP")
        applied["sequence_parallel"] = True
    if not mode.model.experts:
        notes.unused("the model has no experts", ["expert_tensor_parallel_size"])
        applied["expert_tensor_parallel_size"] = 1
    applied |= _stage_options(mode)
    if parallel.recompute_granularity == "selective":
        notes.unused("attention scores are never stored", ["recompute_granularity"])
    parallel = parallel.model_copy(update=applied)
    check_split(parallel, mode.model, len(mode.layout.trainer))
    if mode.config.data.multimodal_keys:
        check_first_stage(parallel, mode.model)
    return parallel


def _stage_options(mode: Mode) -> dict[str, int | None]:
    """Return the sizes of the first and the last stage, where they are not as the user gave them."""
    parallel = mode.config.parallel
    stages = parallel.pipeline_model_parallel_size
    names = ["decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"]
    if stages == 1:
        mode.notes.unused("there is one pipeline stage", names)
        return dict.fromkeys(names, None)
    if parallel.decoder_first_pipeline_num_layers or parallel.decoder_last_pipeline_num_layers:
        return {}
    ends = shorter_or_longer_ends(stages, mode.model.layers)
    if ends:
        counts = stage_layers(parallel.model_copy(update=ends), mode.model.layers)
        mode.notes.add(f"the pipeline stages are uneven, with {' + '.join(map(str, counts))} layers")
    return {**ends}


def _packing(mode: Mode, parallel: ParallelOptions) -> Packing:
    batch = mode.config.batch
    cause = _why_no_prefix_sharing(mode)
    if cause:
        mode.notes.add(f"prefix sharing is off: it would change the result under {cause}")
    if batch.use_dynamic_batch_size:
        mode.notes.unused("--use-dynamic-batch-size counts only tokens", ["micro_batch_size"])
    tokens = batch.max_tokens_per_gpu or sizing.DEFAULT_TOKENS[mode.device]
    return Packing(
        max_tokens=tokens * mode.config.parallel.context_parallel_size,
        max_samples=None if batch.use_dynamic_batch_size else batch.micro_batch_size,
        share_prefixes=not cause and not batch.disable_prefix_sharing,
        whole_samples=mode.needs.full_logits,
        tokens_that_fit=0,  # set last, so that the other choices reserve no room for growth
        user_set_budget=batch.max_tokens_per_gpu is not None,
        lockstep_ranks=lockstep_ranks(parallel),
        pipelined=parallel.pipeline_model_parallel_size > 1,
    )


def _why_no_prefix_sharing(mode: Mode) -> str | None:
    if mode.needs.full_logits:
        return mode.needs.cause_of("full_logits")
    if mode.config.model.hidden_dropout:
        return "--hidden-dropout"
    return None


def _steps_per_rollout(batch: BatchOptions) -> int | None:
    """Return the optimizer steps in a rollout, or None if only a replayed dump's size can tell."""
    steps = batch.num_steps_per_rollout
    step_size = batch.global_batch_size
    if not batch.rollout_batch_size:
        if step_size and not steps:
            return None
        return steps or 1
    samples = batch.rollout_batch_size * batch.n_samples_per_prompt
    if not steps:
        steps = max(samples // step_size, 1) if step_size else 1
    if samples % steps or (step_size and samples != steps * step_size):
        raise UsageError(
            f"a rollout has {samples} samples (--rollout-batch-size x --n-samples-per-prompt), which "
            "--global-batch-size and --num-steps-per-rollout must divide into equal steps"
        )
    return steps


def _skips_zero_advantages(mode: Mode) -> bool:
    if mode.needs.gradient_without_advantage or mode.config.model.enable_mtp_training:
        mode.notes.unused("this loss runs every sample anyway", ["keep_zero_advantage_samples"])
        return False
    return not mode.config.batch.keep_zero_advantage_samples


def _has_head_start(mode: Mode) -> bool:
    """Tell whether the trainer starts on finished groups while the others are still being generated."""
    shares_cores = mode.device == "cpu" and not mode.external
    shares_devices = shares_cores or mode.takes_turns or mode.single_gpu
    if mode.source != "engines" or mode.asynchronous or shares_devices:
        mode.notes.unused("the trainer does not sit idle on devices of its own", ["disable_head_start"])
        return False
    if mode.config.batch.disable_head_start:
        return False
    if cause := _why_training_waits(mode):
        mode.notes.add(f"training waits for the whole rollout, because of {cause}")
        return False
    return True


def _why_training_waits(mode: Mode) -> str | None:
    """Return what makes a group's gradient depend on the other groups, or on the order they finish in."""
    if mode.config.model.deterministic:
        return "--deterministic"
    if mode.config.model.hidden_dropout:
        return "--hidden-dropout"
    if mode.needs.whole_rollout:
        return mode.needs.cause_of("whole_rollout")
    if _steps_per_rollout(mode.config.batch) != 1:
        return "more than one step a rollout"
    return None


def _old_policy_from(mode: Mode) -> int | None:
    """Return the first step of a rollout that needs a pass of the old policy, or None if none does.

    In step 0 the old policy is the current one, so the step's own forward pass usually serves.
    """
    algorithm = mode.config.algorithm
    if not algorithm.uses_advantages:
        return None
    if mode.needs.old_log_probs or mode.config.model.hidden_dropout:
        return 0
    if mode.needs.old_policy or algorithm.use_routing_replay:
        return 1
    return None if algorithm.use_rollout_logprobs else 1


def _has_reference(mode: Mode) -> bool:
    if mode.needs.reference:
        return True
    if mode.config.algorithm.use_kl_loss:
        mode.notes.add("--kl-loss-coef is 0, so no reference model is loaded or run")
    mode.notes.unused("no KL is computed", ["kl_loss_type", "ref_update_interval"])
    return False


def _holds_vision_tower(mode: Mode) -> bool:
    """Tell whether the trainer loads the tower. Without it, an export copies the tower from disk."""
    if not mode.model.vision:
        return False
    # The check scrambles every weight of an engine, so an update must bring the tower too.
    return bool(mode.config.data.multimodal_keys) or mode.config.weights.check_weight_update_equal


def _max_logprob_gap(mode: Mode) -> float | None:
    if mode.source != "engines":
        return None
    in_fp8 = has_fp8_engines(mode) or has_fp8_cache(mode) or mode.config.model.fp8_format
    default = FP8_GAP if in_fp8 else DEFAULT_GAP[mode.device]
    return mode.config.weights.max_logprob_gap or default


def _max_restarts(config: Config) -> int:
    if config.faults.max_restarts is not None:
        return config.faults.max_restarts
    return DEFAULT_RESTARTS if config.checkpoint.save else 0


def _uses_transformer_engine(mode: Mode) -> bool:
    if mode.config.model.transformer_impl != "transformer_engine":
        return False
    if mode.device == "cpu":
        raise UsageError("--transformer-impl transformer_engine needs a GPU")
    if mode.config.lora.lora_rank:
        mode.notes.unused("LoRA has only our own layers", ["transformer_impl"])
        return False
    if not mode.model.quirks.takes_transformer_engine:
        mode.notes.unused(f"{mode.model.family} has only our own layers", ["transformer_impl"])
        return False
    return True


def _uses_cudnn(mode: Mode) -> bool:
    if mode.config.model.attention_backend == "flex":
        return False
    if reason := _why_no_cudnn(mode):
        mode.notes.unused(reason, ["attention_backend"])
        return False
    return True


def _why_no_cudnn(mode: Mode) -> str | None:
    model = mode.model
    always_windowed = all(spec.window for spec in model.layer_specs)
    if model.sinks or model.latent or always_windowed or model.head_dim not in CUDNN_HEAD_DIMS:
        return "cuDNN is not given this model's attention"
    if not mode.hardware.largest.may_be_hopper:
        return "cuDNN's attention needs a Hopper GPU"
    if mode.config.model.deterministic:
        return "cuDNN sums gradients in no fixed order"
    return None


def _check_fp8(mode: Mode, trainer: TrainerPlan) -> None:
    if not trainer.fp8:
        mode.notes.unused("there is no --fp8-format", ["fp8_recipe"])
        return
    node = mode.hardware.largest
    if mode.config.model.fp8_recipe != "tensorwise" and not trainer.transformer_engine:
        raise UsageError("--fp8-recipe blockwise needs Transformer Engine's layers; ours take tensorwise")
    if mode.device == "cuda" and not node.has_fp8:
        raise UsageError(f"--fp8-format needs an Ada, Hopper or later GPU, which {node.gpu_name} is not")
    if mode.device == "cpu":
        mode.notes.add("a CPU rounds as FP8 does, but gains no speed")
    if mode.model.experts:
        mode.notes.add("--fp8-format leaves the routed experts in bf16")
