"""Gathers what the trainer is given at its start: its algorithm, and the setup of its ranks."""

from pathlib import Path

from slimerl.algorithms.algorithm import Algorithm
from slimerl.checkpoint.source import ModelSource
from slimerl.compat.training_hooks import with_slime_hooks
from slimerl.launch.inputs import Inputs
from slimerl.launch.start import Start
from slimerl.plan.plan import TrainerSetup


def training_algorithm(inputs: Inputs) -> Algorithm:
    """Return the algorithm that the trainer and the batch builder run, with slime's hooks in their places."""
    return with_slime_hooks(inputs.recipe.algorithm, inputs.config, inputs.args)


def model_source(inputs: Inputs, start: Start) -> ModelSource:
    """Return what an export takes from the run, besides the weights."""
    model = inputs.config.model
    end_token = next((prompts.end_token for prompts in inputs.prompts if prompts.end_token is not None), None)
    template = None
    if inputs.tokenizer and inputs.config.data.chat_template:
        template = inputs.tokenizer.chat_template
    return ModelSource(
        hf_checkpoint=_lasting_name(model.hf_checkpoint, inputs.hf_folder),
        ref_load=_lasting_name(model.ref_load, start.base) if model.ref_load and start.base else None,
        end_token=end_token,
        chat_template=template,
    )


def _lasting_name(given: str, folder: Path) -> str:
    """Return a hub name as it is, and a folder by its absolute path."""
    return str(folder) if Path(given).is_dir() else given


def trainer_setup(inputs: Inputs, start: Start, run_dir: Path) -> TrainerSetup:
    """Return all that a rank needs to load its models and train them."""
    source = model_source(inputs, start)
    return TrainerSetup(
        config=inputs.config,
        plan=inputs.plan,
        hooks=training_algorithm(inputs).rank_hooks,
        run_dir=run_dir,
        hf_folder=inputs.hf_folder,
        weights=start.weights,
        resumed=start.resumed,
        fresh_optimizer=start.fresh_optimizer,
        total_steps=inputs.total_steps,
        end_token=source.end_token,
        chat_template=source.chat_template,
        base=start.base,
        origin=start.origin,
        initial_adapter=start.initial_adapter,
    )
