"""What the Plan makes of --enable-mtp-training."""

import pytest

from slimerl.types.engine import UPDATE_DRAFT
from slimerl.types.errors import UsageError
from testkit import released, tiny
from tests.plan.helpers import SIZES, machines, plan_for, plan_of

MTP = "--enable-mtp-training"
EAGLE = "--sglang-speculative-algorithm EAGLE"
GLM = SIZES | tiny.FAMILIES["glm4_moe"] | {"model_type": "glm4_moe"}
MIMO = released.MODELS["mimo-7B"][1] | {"model_type": "mimo"}


@pytest.mark.parametrize(("flags", "updates"), [(f"{MTP} {EAGLE}", True), (MTP, False), (EAGLE, False)])
def test_only_a_trained_layer_is_sent_and_only_to_engines_that_draft(flags, updates):
    plan = plan_of(f"{flags} --mtp-num-layers 1", machines(1), "mimo")
    (engine,) = plan.generation.engines
    assert plan.generation.updates_drafts == (UPDATE_DRAFT in engine.server_flags) == updates
    assert plan.trainer.skip_zero_advantages == (MTP not in flags)
    assert any("for exports only" in note for note in plan.notes) == (EAGLE not in flags)


@pytest.mark.parametrize(
    ("family", "flags", "refusal"),
    [
        ("minimax_m2", "", "minimax_m2 has no multi-token prediction layer that slimerl trains"),
        ("deepseek_v3", "", "by its config.json, this model has no multi-token prediction layer"),
        ("mimo", "--mtp-num-layers 2", "--mtp-num-layers 2, but config.json has 1"),
        ("mimo", "--lora-rank 4", "--lora-rank.*--enable-mtp-training"),
        ("qwen3_5", """--multimodal-keys '{"image": "images"}'""", "no image's features"),
        ("mimo", f"{EAGLE} --sglang-speculative-draft-model-path other", "would draft with that model"),
        ("mimo", f"{EAGLE} --update-weight-transport disk", "an update from disk kills an engine"),
    ],
)
def test_refusals(family, flags, refusal):
    with pytest.raises(UsageError, match=refusal):
        plan_of(f"{MTP} {flags}", machines(1), family)


def test_several_layers_are_refused():
    with pytest.raises(UsageError, match=r"config\.json has 3"):
        plan_for(GLM | {"num_nextn_predict_layers": 3}, MTP)


def test_the_estimate_has_the_layer():
    flags = "--max-tokens-per-gpu 4096 --rollout-max-response-len 1024"
    plain = plan_for(MIMO, flags).memory["trainer"]
    with_layer = plan_for(MIMO, f"{flags} {MTP}").memory["trainer"]
    parameters = 4096 * (2 * 4096 + 2 * 1024 + 3 * 11008 + 2 * 4096)
    assert with_layer.resident - plain.resident == (2 + 4 + 12) * parameters
    assert with_layer.working > plain.working
