"""Finds where a run starts: a checkpoint to resume, or the weights of a fresh run."""

import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slimerl.checkpoint import best
from slimerl.checkpoint.folders import (
    LOCK,
    Checkpoint,
    holds_only_an_adapter,
    latest_folder,
    read_checkpoint,
    recorded_origin,
)
from slimerl.checkpoint.frozen import FrozenWeights, check_unchanged, weights_digest
from slimerl.checkpoint.origin import Origin, read_origin
from slimerl.checkpoint.peft import check_adapter
from slimerl.config.hub import is_adapter, local_folder, read_architecture
from slimerl.launch.inputs import Inputs
from slimerl.launch.keep_best import best_so_far
from slimerl.launch.length import load_folder
from slimerl.launch.outputs import is_model_folder
from slimerl.plan.model_split import check_split
from slimerl.types.errors import UsageError, log
from slimerl.types.trainer import Role

# The weight files of transformers, PEFT, llama.cpp, Megatron, verl and others.
WEIGHT_FILES = ("*.safetensors", "*model*.bin", "*model*.pt", "*.pth", "*.ckpt", "*.gguf", "*.distcp")


@dataclass(frozen=True)
class Start:
    """The weights that each model starts from, and the checkpoint that the run resumes, if any."""

    weights: dict[Role, Path]
    resumed: frozenset[Role]  # the models that the checkpoint holds
    checkpoint: Checkpoint | None
    run_id: str
    base: Path | None = None  # the frozen weights under an adapter
    initial_adapter: Path | None = None  # a PEFT adapter that a fresh run starts from
    origin: Path | None = None  # the folder with the untrained parts of the model that the run began with
    # What a checkpoint records of the weights that it does not hold.
    frozen: dict[str, FrozenWeights] = field(default_factory=dict)
    origin_record: Origin | None = None
    best_so_far: best.Best | None = None
    fresh_optimizer: bool = False  # the checkpoint's optimizer state is not read

    @property
    def rollout_id(self) -> int:
        """The first rollout that the run has yet to do."""
        return self.checkpoint.rollout_id + 1 if self.checkpoint else 0


def find_start(inputs: Inputs, restarting: Start | None = None) -> Start:
    """Find each model's weights. `restarting` is the start of this run's previous attempt."""
    config = inputs.config
    trainer = inputs.plan.trainer
    run_id = restarting.run_id if restarting else secrets.token_hex(8)
    if not trainer:
        return Start(weights={}, resumed=frozenset(), checkpoint=None, run_id=run_id)
    base = inputs.hf_folder
    if config.model.ref_load:
        base = _weights("--ref-load", config.model.ref_load, inputs)
    loaded, checkpoint = _find_loaded(inputs, is_restart=restarting is not None)

    initial_adapter = loaded if loaded and is_adapter(loaded) else None
    weights: dict[Role, Path] = {"policy": base}
    if loaded and not initial_adapter:
        weights["policy"] = loaded
    if trainer.reference:
        weights["reference"] = base
    if trainer.critic:
        weights["critic"] = base if trainer.lora else weights["policy"]
    resumed: set[Role] = set()
    if checkpoint:
        resumed.add("policy")
        for role in weights:
            if (checkpoint.folder / role).exists():
                weights[role] = checkpoint.folder / role
                resumed.add(role)
    if teacher := config.algorithm.opd_teacher_load:
        weights["teacher"] = _weights("--opd-teacher-load", teacher, inputs, same_shape=False)

    start = Start(
        weights=weights,
        resumed=frozenset(resumed),
        checkpoint=checkpoint,
        run_id=checkpoint.run_id if checkpoint else run_id,
        base=base if trainer.lora else None,
        initial_adapter=initial_adapter,
        origin_record=_origin_record(weights["policy"], base, checkpoint, inputs),
        best_so_far=best_so_far(config, inputs.criterion, checkpoint),
        fresh_optimizer=_has_fresh_optimizer(checkpoint, inputs, restarting),
    )
    if not restarting:
        _check_first_rollout(start, inputs)
    if start.fresh_optimizer:
        log.info("the optimizer starts afresh, because of --no-load-optim")
    if checkpoint or config.checkpoint.save:
        start = replace(start, frozen=_frozen_weights(start, inputs))
    if checkpoint:
        check_unchanged(checkpoint.frozen, start.frozen)
    if start.origin_record:
        origin = _origin_folder(start.origin_record, base, inputs, resumes=checkpoint is not None)
        start = replace(start, origin=origin)
    _check_data(start, inputs)
    return start


def _find_loaded(inputs: Inputs, is_restart: bool) -> tuple[Path | None, Checkpoint | None]:
    """Return the folder that the run loads, and its checkpoint if it is one of ours.

    A restart takes the run's own latest checkpoint in place of --load.
    """
    save = inputs.config.checkpoint.save
    saved = latest_folder(Path(save).resolve()) if save else None
    continues = is_restart and saved is not None
    loaded = saved if continues else _loaded(inputs)
    checkpoint = read_checkpoint(loaded) if loaded else None
    if checkpoint and inputs.config.checkpoint.finetune and not continues:
        _check_finetune(checkpoint, saved)
        checkpoint = None
    if save and saved:
        _check_save(save, saved, loaded, checkpoint)
    if loaded:
        _check_lora(loaded, checkpoint, inputs)
    if loaded and not checkpoint:
        log.info(
            f"taking only the weights of {loaded}: "
            "the optimizer, the step and the data position are not restored"
        )
    return loaded, checkpoint


def _check_finetune(checkpoint: Checkpoint, saved: Path | None) -> None:
    """Refuse --finetune where a fresh run cannot start from the checkpoint's weights."""
    if saved and saved.samefile(checkpoint.folder):
        raise UsageError(
            f"--finetune would start afresh in the --save folder of {checkpoint.folder}. "
            "Leave it out to resume, or save to another folder"
        )
    if checkpoint.lora:
        raise UsageError(
            f"--finetune: {checkpoint.folder} holds only an adapter; "
            "write it with `slimerl export --adapter-only`, and give that as --load"
        )


def _has_fresh_optimizer(checkpoint: Checkpoint | None, inputs: Inputs, restarting: Start | None) -> bool:
    """Tell whether --no-load-optim applies. It does not to a checkpoint that this run has saved since."""
    if restarting:
        return restarting.fresh_optimizer and restarting.checkpoint == checkpoint
    return checkpoint is not None and inputs.config.checkpoint.no_load_optim


def _check_first_rollout(start: Start, inputs: Inputs) -> None:
    """Refuse a run that does not start at --start-rollout-id."""
    wanted = inputs.config.checkpoint.start_rollout_id
    if wanted is None or wanted == start.rollout_id:
        return
    if not start.checkpoint:
        raise UsageError(
            f"--start-rollout-id {wanted}, but no checkpoint of slimerl is resumed, so the run starts at 0"
        )
    advice = f"--ckpt-step {wanted - 1}" if wanted else "--finetune"
    raise UsageError(
        f"--start-rollout-id {wanted}, but {start.checkpoint.folder} resumes at rollout {start.rollout_id}. "
        f"Leave the flag out to resume there, or add {advice}"
    )


def _check_data(start: Start, inputs: Inputs) -> None:
    """Check the data of the remaining rollouts: that the prompts are unchanged, or that each dump exists."""
    remaining = range(start.rollout_id, inputs.num_rollout)
    if start.checkpoint and inputs.prompts and remaining:
        inputs.new_source().check_prompts(start.checkpoint.data_state())
    if inputs.plan.source != "replay":
        return
    for rollout_id in remaining:
        dump = inputs.config.replayed(rollout_id)
        if not Path(dump).is_file():
            _not_yet_written(f"--load-debug-rollout-data: {dump} does not exist", inputs)
            return


def _origin_record(policy: Path, base: Path, checkpoint: Checkpoint | None, inputs: Inputs) -> Origin | None:
    """Return where the policy's untrained parts come from, or None if they come from --hf-checkpoint."""
    # A checkpoint records this from version 3 on. Under LoRA the parts are the base model's, found below.
    if checkpoint and checkpoint.format_version >= 3 and not checkpoint.lora:
        return checkpoint.origin
    prefixes = inputs.plan.model.untrained
    for folder in (policy, base):
        if not prefixes or folder == inputs.hf_folder:
            return None
        if (folder / "config.json").exists():
            origin = read_origin(folder, prefixes)
            return origin if origin.digests else None
        if recorded := recorded_origin(folder):
            return recorded
    return None


def _origin_folder(record: Origin, base: Path, inputs: Inputs, resumes: bool) -> Path | None:
    """Return the folder that now holds the recorded untrained parts, or None if there is none.

    A resume is refused if its export would then get another model's vision tower.
    """
    found = record.find([base, inputs.hf_folder])
    if found or not inputs.config.checkpoint.exports:
        return found
    assert inputs.plan.trainer
    problem = f"{record.folder}, which these weights began from, is gone or has changed"
    copies_the_tower = inputs.plan.model.vision and not inputs.plan.trainer.vision_tower
    if resumes and copies_the_tower:
        raise UsageError(
            f"{problem}, and an export copies its vision tower. Put it back, or give a copy as --ref-load. "
            "To export with the tower of --hf-checkpoint, give the checkpoint as --ref-load and no --load"
        )
    log.warning(f"{problem}, so an export copies the untrained tensors of --hf-checkpoint")
    return None


def _check_save(save: str, saved: Path, loaded: Path | None, checkpoint: Checkpoint | None) -> None:
    """Refuse to save beside the checkpoint `saved`, unless it is the one that this run resumes."""
    if saved == Path(save).resolve():
        raise UsageError(f"--save {save} is one checkpoint; name a folder that holds them")
    if not (loaded and saved.samefile(loaded)):
        raise UsageError(
            f"--save {save} already holds {saved.name}. Give it as --load to resume, "
            "or save to another folder"
        )
    if not checkpoint:
        raise UsageError(
            f"--save would mix our checkpoints with {saved}, which is not ours; save to another folder"
        )


def _frozen_weights(start: Start, inputs: Inputs) -> dict[str, FrozenWeights]:
    """Identify the weights that no checkpoint of this run holds."""
    model = inputs.config.model
    source = f"--ref-load {model.ref_load}" if model.ref_load else f"--hf-checkpoint {model.hf_checkpoint}"
    frozen = {}
    if start.base:
        frozen["base"] = FrozenWeights(source, weights_digest(start.base))
    elif "reference" in start.weights and "reference" not in start.resumed:
        frozen["reference"] = FrozenWeights(source, weights_digest(start.weights["reference"]))
    if "teacher" in start.weights:
        source = f"--opd-teacher-load {inputs.config.algorithm.opd_teacher_load}"
        frozen["teacher"] = FrozenWeights(source, weights_digest(start.weights["teacher"]))
    return frozen


def _not_yet_written(problem: str, inputs: Inputs) -> None:
    """Refuse a run that lacks an earlier job's output. A dry run may come first, so it only warns."""
    if not inputs.config.debug.dry_run:
        raise UsageError(problem)
    log.warning(f"{problem}, and the run will be refused unless it does by then")


def lora_record(inputs: Inputs) -> dict[str, Any] | None:
    """Return what a checkpoint records of the run's adapter, or None if the run has none."""
    trainer = inputs.plan.trainer
    if not trainer or not trainer.lora:
        return None
    lora = trainer.lora
    flags = (
        f"--lora-rank {lora.rank} --lora-alpha {lora.alpha:g} --lora-target-modules {' '.join(lora.targets)}"
    )
    return {"flags": flags}


def _check_lora(folder: Path, checkpoint: Checkpoint | None, inputs: Inputs) -> None:
    """Refuse a --load that does not fit the run's LoRA flags, or their absence."""
    assert inputs.plan.trainer
    if is_adapter(folder):
        check_adapter(folder, inputs.plan.trainer.lora)
        return
    saved = checkpoint.lora if checkpoint else None
    wanted = lora_record(inputs)
    if wanted and not saved:
        raise UsageError(
            f"--load {folder} holds a whole model; to train an adapter on it, give it as --ref-load"
        )
    if saved and not (wanted and wanted["flags"] == saved["flags"]):
        raise UsageError(f"--load {folder} holds an adapter, and resumes only with {saved['flags']}")


def _loaded(inputs: Inputs) -> Path | None:
    """Return the model, adapter or checkpoint that --load names, or None if the run starts afresh."""
    folder = load_folder(inputs.config)
    if not folder:
        return None
    options = inputs.config.checkpoint
    if options.ckpt_step is not None and not folder.exists():
        _not_yet_written(f"--ckpt-step {options.ckpt_step}: {folder} does not exist", inputs)
    if is_model_folder(folder):
        return folder.resolve() if is_adapter(folder) else _weights("--load", str(folder), inputs)
    if found := latest_folder(folder):
        return found
    saves_here = options.save is not None and Path(options.save).resolve() == folder.resolve()
    if unread := _unread_file(folder, only_weights=saves_here):
        raise UsageError(
            f"--load {options.load} holds {unread}, but is no checkpoint, Hugging Face model or PEFT "
            "adapter. Name the folder of one, or an empty folder to start afresh"
        )
    log.info(f"--load {options.load} holds no checkpoint, so this run starts afresh")
    return None


def _unread_file(folder: Path, only_weights: bool) -> Path | None:
    """Return a file that shows the folder is not empty, so that a fresh start would ignore its contents.

    With `only_weights`, other files do not count, since a run may have left logs in its own --save.
    """
    kept = best.read_best(folder) if only_weights else None
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if kept and not kept.trained and name.parts[0] == best.EXPORT:
            continue  # a run exported its first weights, and died before its first save
        hidden = any(part.startswith(".") or part.endswith(".incomplete") for part in name.parts)
        if hidden or path.name == LOCK or path.is_dir():
            continue
        for_engines = path.parent.match("weight_v*")  # of the disk transport
        holds_weights = any(map(path.match, WEIGHT_FILES)) and not for_engines
        if holds_weights or not only_weights:
            return name
    return None


def _weights(option: str, path: str, inputs: Inputs, same_shape: bool = True) -> Path:
    """Return the folder of the model that `option` names. Refuse one that does not match --hf-checkpoint."""
    folder = local_folder(path, weights=not inputs.config.debug.dry_run)
    if not (folder / "config.json").exists():
        if is_adapter(folder):
            raise UsageError(f"{option} {path} holds only an adapter; merge it, or give it as --load")
        if found := latest_folder(folder):
            if holds_only_an_adapter(found):
                raise UsageError(f"{option} {path} holds only an adapter; give a --save-hf export of it")
            return found
        raise UsageError(f"{option} {path} holds neither a Hugging Face nor a Megatron checkpoint")
    architecture = read_architecture(folder, weights_only=True)
    if not architecture.vision:  # the tower then comes from --hf-checkpoint
        architecture = replace(architecture, vision=inputs.plan.model.vision)
    for name, ours, theirs in inputs.plan.model.differences(architecture):
        if same_shape or name == "vocab":
            raise UsageError(f"{option} has {name} {theirs}, but --hf-checkpoint has {ours}")
    trainer = inputs.plan.trainer
    if trainer and not same_shape:
        try:
            check_split(trainer.parallel, architecture, len(trainer.slots))
        except UsageError as error:
            raise UsageError(f"{option} {path} does not fit the trainer's layout: {error}") from None
    return folder
