"""Decides whether the multi-token prediction (MTP) layer is trained, and which engines draft with it."""

from slimerl.config.engine_groups import EngineGroup
from slimerl.plan.mode import Mode
from slimerl.plan.plan import TrainerPlan
from slimerl.plan.server_flags import has_draft
from slimerl.types.errors import UsageError

FLAG = "--enable-mtp-training"
# SGLang's flags under which a draft would not be the trained layer, and why.
OTHER_DRAFTS = {
    "speculative-draft-model-path": "the engines would draft with that model",
    "speculative-draft-model-quantization": "the draft would be quantised once, and take no update",
    "speculative-token-map": "the draft would keep a copy of the first output layer",
    "speculative-moe-runner-backend": "it may repack the draft's experts, which then take no update",
    "enable-multi-layer-eagle": "its drafts take no update",
}


def trains_mtp(mode: Mode) -> bool:
    """Tell whether the trainer trains the layer. Refuse a run that asks for that and cannot do it."""
    config = mode.config
    layer = mode.model.mtp
    if not config.model.enable_mtp_training:
        return False
    if not layer and mode.model.quirks.has_draft_layer:
        raise UsageError(f"{FLAG}: by its config.json, this model has no multi-token prediction layer")
    if not layer:
        raise UsageError(
            f"{FLAG}: {mode.model.family} has no multi-token prediction layer that slimerl trains"
        )
    if layer.count != 1:
        raise UsageError(f"{FLAG} trains one layer, as SGLang drafts with one; config.json has {layer.count}")
    if config.data.multimodal_keys and config.batch.num_rollout != 0:
        raise UsageError(f"{FLAG} cannot be used with --multimodal-keys: the layer gets no image's features")

    groups = [engine.group for engine in mode.layout.engines if _drafts_for_the_policy(engine.group)]
    for name, reason in OTHER_DRAFTS.items():
        if any(name in group.flags for group in groups):
            raise UsageError(f"{FLAG} cannot be used with --sglang-{name}: {reason}")
    if mode.source == "engines" and not groups:
        mode.notes.add(
            "the MTP layer is trained for exports only: an engine that the job starts drafts with it under "
            "--sglang-speculative-algorithm EAGLE"
        )
    return True


def updates_draft(trainer: TrainerPlan | None, group: EngineGroup) -> bool:
    """Tell whether weight updates bring the trained layer to the drafts of this group's engines."""
    return bool(trainer and trainer.mtp) and _drafts_for_the_policy(group)


def _drafts_for_the_policy(group: EngineGroup) -> bool:
    return has_draft(group.flags) and not group.frozen
