"""Finds where a run starts: a checkpoint to resume, or the weights of a fresh run."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimerl.checkpoint.folders import Checkpoint, holds_only_an_adapter, latest_folder, read_checkpoint
from slimerl.config.hub import local_folder, read_architecture
from slimerl.launch.inputs import Inputs
from slimerl.launch.outputs import is_model_folder
from slimerl.plan.layout import check_split
from slimerl.types.errors import UsageError, log
from slimerl.types.trainer import Role


@dataclass(frozen=True)
class Start:
    weights: dict[Role, Path]
    resumed: frozenset[Role]
    checkpoint: Checkpoint | None
    run_id: str
    base: Path | None = None  # the frozen weights under an adapter

    @property
    def rollout_id(self) -> int:
        return self.checkpoint.rollout_id + 1 if self.checkpoint else 0


def find_start(inputs: Inputs, restarting: Start | None = None) -> Start:
    """`restarting` is the start of this run's previous attempt."""
    config, trainer = inputs.config, inputs.plan.trainer
    run_id = restarting.run_id if restarting else secrets.token_hex(8)
    if not trainer:
        return Start({}, frozenset(), None, run_id)
    base = _weights("--ref-load", given, inputs) if (given := config.model.ref_load) else inputs.hf_folder
    saved = latest_folder(Path(config.checkpoint.save).resolve()) if config.checkpoint.save else None
    loaded = saved if restarting and saved else _loaded(config.checkpoint.load, inputs)
    if saved and saved == Path(str(config.checkpoint.save)).resolve():
        raise UsageError(f"--save {config.checkpoint.save} is one checkpoint; name a folder that holds them")
    if saved and not (loaded and saved.samefile(loaded)):
        raise UsageError(
            f"--save {config.checkpoint.save} already holds {saved.name}. Give it as --load to resume, "
            "or save to another folder"
        )
    checkpoint = read_checkpoint(loaded) if loaded else None
    if loaded:
        _check_lora(loaded, checkpoint.lora if checkpoint else None, lora_record(inputs))
    if loaded and not checkpoint:
        log.info(
            f"taking only the weights of {loaded}: "
            "the optimizer, the step and the data position are not restored"
        )
        if saved:
            raise UsageError(
                f"--save would mix our checkpoints with {saved}, which is not ours; save to another folder"
            )

    weights: dict[Role, Path] = {"policy": loaded or base}
    resumed: set[Role] = {"policy"} if checkpoint else set()
    if trainer.reference:
        weights["reference"] = base
    if trainer.critic:
        weights["critic"] = base if trainer.lora else loaded or base
    for role in weights:
        if checkpoint and (checkpoint.folder / role).exists():
            weights[role] = checkpoint.folder / role
            resumed.add(role)
    if path := config.algorithm.opd_teacher_load:
        weights["teacher"] = _weights("--opd-teacher-load", path, inputs, same_shape=False)
    start = Start(
        weights,
        frozenset(resumed),
        checkpoint,
        checkpoint.run_id if checkpoint else run_id,
        base if trainer.lora else None,
    )
    if checkpoint and inputs.prompts and start.rollout_id < inputs.num_rollout:
        inputs.new_source().check_prompts(checkpoint.data_state())
    if inputs.plan.source == "replay":
        dumps = map(config.replayed, range(start.rollout_id, inputs.num_rollout))
        if absent := next((dump for dump in dumps if not Path(dump).is_file()), None):
            _not_yet_written(f"--load-debug-rollout-data: {absent} does not exist", inputs)
    return start


def _not_yet_written(problem: str, inputs: Inputs) -> None:
    """Of what an earlier job writes. A dry run may come before that job."""
    if not inputs.config.debug.dry_run:
        raise UsageError(problem)
    log.warning(f"{problem}, and the run will be refused unless it does by then")


def lora_record(inputs: Inputs) -> dict[str, Any] | None:
    """What a checkpoint says of its adapter."""
    if not (lora := inputs.plan.trainer and inputs.plan.trainer.lora):
        return None
    flags = (
        f"--lora-rank {lora.rank} --lora-alpha {lora.alpha:g} --lora-target-modules {' '.join(lora.targets)}"
    )
    return {"flags": flags, "base": inputs.config.model.ref_load or inputs.config.model.hf_checkpoint}


def _check_lora(folder: Path, saved: dict[str, Any] | None, wanted: dict[str, Any] | None) -> None:
    if wanted and not saved:
        raise UsageError(
            f"--load {folder} holds a whole model; to train an adapter on it, give it as --ref-load"
        )
    if saved and not (wanted and wanted["flags"] == saved["flags"]):
        raise UsageError(f"--load {folder} holds an adapter, and resumes only with {saved['flags']}")
    if saved and wanted and wanted["base"] != saved["base"]:
        log.warning(
            f"the adapter was trained on {saved['base']}; {wanted['base']} must hold the same weights"
        )


def _loaded(path: str | None, inputs: Inputs) -> Path | None:
    if not path:
        return None
    if (step := inputs.config.checkpoint.ckpt_step) is not None:
        folder = Path(os.path.abspath(path), f"iter_{step:07}")
        if not folder.exists():
            _not_yet_written(f"--ckpt-step {step}: {folder} does not exist", inputs)
        return latest_folder(folder)
    if is_model_folder(Path(path)):
        return _weights("--load", path, inputs)
    if not (found := latest_folder(Path(os.path.abspath(path)))):
        log.info(f"--load {path} holds no checkpoint, so this run starts afresh")
    return found


def _weights(option: str, path: str, inputs: Inputs, same_shape: bool = True) -> Path:
    folder = local_folder(path, weights=not inputs.config.debug.dry_run)
    if not (folder / "config.json").exists():
        if found := latest_folder(folder):
            if holds_only_an_adapter(found):
                raise UsageError(f"{option} {path} holds only an adapter; give a --save-hf export of it")
            return found
        raise UsageError(f"{option} {path} holds neither a Hugging Face nor a Megatron checkpoint")
    for name, ours, theirs in inputs.plan.model.differences(read_architecture(folder)):
        if same_shape or name == "vocab":
            raise UsageError(f"{option} has {name} {theirs}, but --hf-checkpoint has {ours}")
    if not same_shape and (trainer := inputs.plan.trainer):
        try:
            check_split(trainer.parallel, read_architecture(folder), len(trainer.slots))
        except UsageError as error:
            raise UsageError(f"{option} {path} does not fit the trainer's layout: {error}") from None
    return folder
