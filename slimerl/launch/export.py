"""Implements `slimerl export`: writes a checkpoint in Hugging Face format, with no GPU and no Ray.

It sets up one rank as a resume of no rollouts would, and so has the checks of a resume.
"""

import math
from dataclasses import replace
from pathlib import Path

from slimerl.checkpoint import best
from slimerl.checkpoint.stored_model import StoredModel
from slimerl.cluster.lone_rank import call_on_a_lone_rank
from slimerl.compat.flags import parse
from slimerl.launch.inputs import read_inputs
from slimerl.launch.preview import Preview
from slimerl.launch.start import find_start
from slimerl.launch.training import trainer_setup
from slimerl.plan.plan import TrainerSetup
from slimerl.system.export_folder import ADAPTER, discard_unfinished, foreign_files
from slimerl.types.errors import UsageError, log
from slimerl.types.trainer import CONVERTER

DTYPES = ("bfloat16", "float32")
NO_TRAINING = {
    "device": "cpu",
    "num_rollout": 0,
    "loss_type": "sft_loss",  # so that the Plan has no engine
    "lr_decay_style": "constant",  # so that no schedule is taken from the checkpoint
}


def export_model(
    stored: StoredModel,
    output: Path,
    *,
    dtype: str | None = None,
    adapter_only: bool = False,
    seconds: float | None = None,
) -> None:
    """Write the model into `output`, by default in its trained type. `seconds` is --trainer-timeout."""
    if seconds is not None and not 0 < seconds < math.inf:
        raise UsageError(f"--trainer-timeout takes a positive number of seconds, but got {seconds:g}")
    if adapter_only and not stored.lora_flags:
        raise UsageError(f"--adapter-only: {stored.folder} holds a whole model, and no adapter")
    setup = export_setup(stored, output, dtype)
    log.info(f"exporting {stored.folder} in {setup.plan.dtype}")
    seconds = seconds or setup.config.faults.trainer_timeout
    try:
        call_on_a_lone_rank(CONVERTER, setup, output, adapter_only, seconds=seconds)
    finally:
        discard_unfinished(output)  # a rank that is killed leaves its files


def export_setup(stored: StoredModel, output: Path, dtype: str | None = None) -> TrainerSetup:
    """Check the model and the output folder, and return what the rank is told."""
    if dtype not in (None, *DTYPES):
        raise UsageError(f"--dtype takes {' or '.join(DTYPES)}, but got {dtype!r}")
    _check_output(stored, output)
    source = stored.source
    options = NO_TRAINING | {
        "hf_checkpoint": source.hf_checkpoint,
        "ref_load": source.ref_load,
        "load": stored.folder,
        "save_hf": output,
    }
    if stored.has_tower:  # the trainer holds a vision tower only in a run with images
        options["multimodal_keys"] = {"image": "images"}
    if stored.has_mtp_layer:
        options["enable_mtp_training"] = True
    preview = Preview(parse(stored.lora_flags, options), asynchronous=False)
    config, plan = preview.plan_for(preview.hardware)
    inputs = read_inputs(config, replace(plan, export_dtype=dtype or stored.dtype), preview.recipe)
    return replace(
        trainer_setup(inputs, find_start(inputs), run_dir=output),
        trains=False,
        end_token=source.end_token,
        chat_template=source.chat_template,
    )


def _check_output(stored: StoredModel, output: Path) -> None:
    """Refuse a folder whose files the export reads, or must not replace."""
    output = output.resolve()
    folder = stored.folder.resolve()
    if output.is_file():
        raise UsageError(f"{output} is a file, but an export is a folder")
    bases = [
        Path(model).resolve() for model in (stored.source.hf_checkpoint, stored.source.ref_load) if model
    ]
    if output.is_relative_to(folder) or output in bases or output / ADAPTER == folder:
        raise UsageError(f"the export reads from {output}, so it cannot go there; name another folder")
    kept = best.read_best(output.parent) if output.name == best.EXPORT else None
    if kept and folder != (output.parent / (kept.checkpoint or "")).resolve():
        chosen = kept.checkpoint or "the starting model"
        raise UsageError(
            f"{output} holds the weights that --keep-best chose ({chosen}), "
            f"and these are {stored.folder}; name another folder"
        )
    foreign = foreign_files(output)
    if foreign:
        raise UsageError(
            f"{output} holds {', '.join(foreign[:5])}, which no export of slimerl wrote; "
            "move that away, or name another folder"
        )
