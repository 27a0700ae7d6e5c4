"""Counts a run's rollouts and steps.

The work in a resumed checkpoint counts as it was done, even if the batch sizes have changed since.
"""

import math
import os
from pathlib import Path

from slimerl.checkpoint.folders import Checkpoint, groups_after, latest_folder, read_checkpoint
from slimerl.config.options import Config
from slimerl.data.dumps import load_dump
from slimerl.plan.plan import Plan
from slimerl.types.errors import UsageError, log


def load_folder(config: Config) -> Path | None:
    """Return the folder that --load and --ckpt-step name. A link is not followed."""
    if not config.checkpoint.load:
        return None
    root = Path(os.path.abspath(config.checkpoint.load))
    step = config.checkpoint.ckpt_step
    return root if step is None else root / f"iter_{step:07}"


def loaded_checkpoint(config: Config) -> Checkpoint | None:
    """Return the checkpoint of ours that --load resumes, if there is one."""
    root = None if config.checkpoint.finetune else load_folder(config)
    folder = latest_folder(root) if root else None
    return read_checkpoint(folder) if folder else None


def with_saved_decay(config: Config, checkpoint: Checkpoint | None) -> Config:
    """Return the Config with the checkpoint's linear decay, unless the user chose a decay style.

    Otherwise the default, a constant rate, would make the learning rate jump back to its peak.
    """
    if not checkpoint or checkpoint.lr_decay_style != "linear" or config.given("lr_decay_style"):
        return config
    log.info("the learning rate goes on decaying linearly, as in the checkpoint; --lr-decay-style changes it")
    return config.with_options({"lr_decay_style": "linear"})


def rollouts_to_train(groups: int, config: Config, checkpoint: Checkpoint | None) -> int:
    """Count the rollouts that the whole run needs in order to train `groups` groups."""
    batch_size = config.batch.rollout_batch_size or 1
    done = _rollouts_done(checkpoint)
    left = max(groups - groups_after(done, batch_size, checkpoint), 0)
    return done + math.ceil(left / batch_size)


def count_steps(config: Config, plan: Plan, rollouts: int, checkpoint: Checkpoint | None) -> int:
    """Count the optimizer steps of the whole run, over which the learning rate decays."""
    trainer = plan.trainer
    steps = checkpoint.steps if checkpoint else 0
    remaining = range(_rollouts_done(checkpoint), rollouts)
    if trainer and trainer.steps_per_rollout:
        return steps + len(remaining) * trainer.steps_per_rollout
    schedule_needs_count = not config.optimizer.lr_decay_iters and not config.optimizer.lr_is_constant
    if trainer and plan.source == "replay" and schedule_needs_count:
        return steps + sum(_replayed_steps(config, rollout_id) for rollout_id in remaining)
    return steps + len(remaining)


def _rollouts_done(checkpoint: Checkpoint | None) -> int:
    return checkpoint.rollout_id + 1 if checkpoint else 0


def _replayed_steps(config: Config, rollout_id: int) -> int:
    """Count the optimizer steps that one rollout's dump gives."""
    try:
        samples = load_dump(config.replayed(rollout_id))
    except UsageError as error:
        raise UsageError(f"{error}; its steps are counted unless --lr-decay-iters is given") from None
    return max(len(samples) // (config.batch.global_batch_size or 1), 1)
