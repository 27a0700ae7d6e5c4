"""Implements `slimerl eval`: scores one model on evaluation sets, and writes the results.

It is a job of no rollouts on a Hugging Face folder. A checkpoint or an adapter is first exported to a
temporary one, so that the job needs no trainer and none of the flags that the weights were trained with.
"""

import json
import math
import os
import secrets
import tempfile
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from slimerl.checkpoint.folders import latest_folder
from slimerl.checkpoint.stored_model import StoredModel, find_stored_model
from slimerl.config.hub import is_adapter
from slimerl.config.options import SECTIONS, Config, flag
from slimerl.launch.export import export_model
from slimerl.launch.inputs import read_inputs
from slimerl.launch.job import dry_run, launch
from slimerl.launch.objects import Objects
from slimerl.launch.preview import Preview
from slimerl.launch.recipe import make_recipe
from slimerl.plan.hardware import this_machine
from slimerl.plan.plan import dtype_on
from slimerl.system.concurrency import exits_as_errors
from slimerl.system.files import writing
from slimerl.system.signals import raising_at_sigterm
from slimerl.tracking.history import read_history
from slimerl.tracking.run_folder import RESULTS
from slimerl.tracking.tracker import holds_a_run
from slimerl.types.batch import Metrics
from slimerl.types.errors import UsageError, log

# These say where a stored model is, and are read before the job starts.
STORED_MODEL_OPTIONS = ("ckpt_step", "ref_load")
# A training job's flags or --config file may hold these. They would make the job train, save or skip.
TRAINING_OPTIONS = (
    *SECTIONS["checkpoint"].model_fields,
    *SECTIONS["lora"].model_fields,
    "ref_load",
    "prompt_data",
    "data_config",
    "task_set",
    "num_rollout",
    "num_epoch",
    "eval_interval",
    "skip_eval_before_train",
    "max_weight_staleness",
    "save_sft_data",
    "sft_data_min_reward",
    "load_debug_rollout_data",
    "debug_train_only",
)


@dataclass(frozen=True)
class Scores:
    """The result of `slimerl eval`, as its file holds it."""

    model: str
    metrics: Metrics


def score_model(model: str, config: Config, objects: Objects, may_exit: bool) -> Scores | None:
    """Evaluate a model, an adapter or a checkpoint. A dry run prints the Plan and returns None."""
    stored = _stored(model, config)
    config = _only_evaluating(config, model, stored)
    workload = make_recipe(config, objects).workload
    if not workload.sets.has_evaluation and not workload.needs.own_evaluation:
        raise UsageError("there is nothing to evaluate on: give --eval-prompt-data or --eval-config")
    if config.engine.rollout_external_engine_addrs and config.debug.debug_rollout_only:
        if stored:
            raise UsageError(f"external engines keep their own weights; export {model}, and serve that")
        log.warning(f"the external engines are scored with the weights that they have, which must be {model}")
    if config.debug.dry_run:
        dry_run(_before_the_export(config, objects, stored))
        return None

    run_dir = _run_dir(config)
    config = config.with_options({"run_dir": str(run_dir)})
    if stored:
        _launch_on_an_export(stored, config, objects, may_exit)
    else:
        launch(Preview(config, asynchronous=False, objects=objects), may_exit=may_exit)
    metrics = {name: series[0] for name, series in read_history(run_dir).metrics.items()}
    scores = Scores(model=str(stored.folder) if stored else model, metrics=metrics)
    _write(scores, run_dir / RESULTS)
    return scores


def _stored(model: str, config: Config) -> StoredModel | None:
    """Return the checkpoint or the adapter that `model` names, or None if it is a Hugging Face model."""
    path = Path(model).expanduser()
    step = config.checkpoint.ckpt_step
    is_stored = latest_folder(path) is not None or is_adapter(path)
    is_hugging_face = not path.exists() or ((path / "config.json").exists() and not is_stored)
    if is_hugging_face and step is None:
        return None
    base = config.model.hf_checkpoint
    return find_stored_model(
        path, step=step, hf_checkpoint=None if Path(base) == path else base, ref_load=config.model.ref_load
    )


def _only_evaluating(config: Config, model: str, stored: StoredModel | None) -> Config:
    """Return the options of a job that only evaluates. A stored model's base stands in until its export."""
    unread = config.changed().intersection(TRAINING_OPTIONS)
    if stored:
        unread.difference_update(STORED_MODEL_OPTIONS)
    elif Path(config.model.hf_checkpoint) != Path(model).expanduser():
        unread.add("hf_checkpoint")
    if unread:
        log.info(f"{', '.join(map(flag, sorted(unread)))}: not used, as only {model} is evaluated")
    hf_checkpoint = stored.source.hf_checkpoint if stored else os.path.expanduser(model)
    samples = config.algorithm.loss_type != "sft_loss"  # or else a trainer computes the loss
    return config.without(TRAINING_OPTIONS).with_options(
        {"hf_checkpoint": hf_checkpoint, "num_rollout": 0, "debug_rollout_only": samples}
    )


def _run_dir(config: Config) -> Path:
    """Return the folder for the results. Refuse a training run's, whose records would be moved aside."""
    if not config.tracking.run_dir:
        name = f"eval-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        return Path("runs", name).resolve()
    run_dir = Path(config.tracking.run_dir).resolve()
    if holds_a_run(run_dir) and json.loads((run_dir / "options.json").read_bytes()).get("num_rollout"):
        raise UsageError(f"--run-dir {run_dir} is a training run's; name another folder")
    return run_dir


def _before_the_export(config: Config, objects: Objects, stored: StoredModel | None) -> Preview:
    """Return the job as it is on the base model, but with the chat template that the export will have."""
    if stored and stored.source.chat_template and not config.data.chat_template:
        settings = {"chat_template": stored.source.chat_template} | config.data.apply_chat_template_kwargs
        config = config.with_options({"apply_chat_template_kwargs": settings})
    return Preview(config, asynchronous=False, objects=objects)


def _launch_on_an_export(stored: StoredModel, config: Config, objects: Objects, may_exit: bool) -> None:
    """Export the model into the run's folder, which every node sees, and evaluate that."""
    preview = _before_the_export(config, objects, stored)
    if preview.plan:
        with exits_as_errors():  # an export takes minutes, so bad rows are refused before it
            read_inputs(preview.config, preview.plan, preview.recipe)
    run_dir = Path(str(config.tracking.run_dir))
    with writing(run_dir):
        run_dir.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=".weights-", dir=run_dir)
    with raising_at_sigterm(), temporary as folder:
        device = config.cluster.device or this_machine().default_device
        export_model(stored, Path(folder), dtype=dtype_on(device), seconds=config.faults.trainer_timeout)
        objects = replace(objects, exported_from=str(stored.folder))
        config = config.with_options({"hf_checkpoint": folder})
        launch(Preview(config, asynchronous=False, objects=objects), may_exit=may_exit)


def _write(scores: Scores, path: Path) -> None:
    finite = {name: value if math.isfinite(value) else None for name, value in scores.metrics.items()}
    with writing(path):
        path.write_text(json.dumps({"model": scores.model, "metrics": finite}, indent=2) + "\n")
    log.info(f"the results are in {path}")
