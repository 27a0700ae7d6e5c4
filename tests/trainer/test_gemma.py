"""What only a Gemma has: capped logits, the tokens of images in a text, and towers that are only copied."""

import json
import shutil

import pytest
import torch

from testkit import oracle, ranks, tiny
from testkit.ranks import CP, EP, PP, TP
from tests.trainer.check import column

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def test_logits_are_capped_before_the_temperature_and_within_a_sampling_mask(tiny_model, tmp_path):
    model = tiny_model("gemma4", enable_moe_block=False)
    rollouts = [oracle.with_top_p(oracle.rollout(seed), seed) for seed in (0, 1)]
    metrics = ranks.train(model, f"{TP} {CP} --rollout-temperature 0.7", rollouts, tmp_path)
    trained, norms = oracle.grpo(model, rollouts, temperature=0.7)
    assert column(metrics, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert oracle.weight_error(trained, tmp_path) < 1e-4


def test_a_sampled_image_token_is_embedded_as_itself_and_the_tower_is_copied(tiny_model, tmp_path):
    """transformers would embed it as padding, so it is not told of the token."""
    samples = oracle.rollout(0)
    _, norms = oracle.grpo(tiny_model("gemma4"), [samples])
    model = shutil.copytree(tiny_model("gemma4"), tmp_path / "model")
    tiny.edit_config(model, image_token_id=samples[0].tokens[3])
    metrics = ranks.train(model, f"{PP} {EP}", [samples], tmp_path / "export")
    assert column(metrics, "grad_norm") == pytest.approx(norms, rel=1e-4)

    before = oracle.tensors(model)
    after = oracle.tensors(tmp_path / "export")
    assert after.keys() == before.keys()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "vision" in name or name.endswith("layer_scalar")}
    text = json.loads((tmp_path / "export" / "config.json").read_text())["text_config"]
    assert text["num_experts_per_tok"] == text["top_k_experts"]
