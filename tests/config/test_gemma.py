"""How a Gemma's config.json is read, and what the Plan makes of it."""

import json
from pathlib import Path

import pytest

from slimerl.config.model_args import model_args_script
from slimerl.config.model_parts import WindowedAttention
from slimerl.plan.engine_memory import cached_values
from slimerl.plan.engine_split import engine_split
from slimerl.types.engine import DECODE_KERNELS, SPECULATE
from slimerl.types.errors import UsageError
from slimerl_megatron.models import describe
from testkit import released, tiny
from tests.plan.helpers import machines, plan_for

SCRIPTS = Path(__file__).parents[2] / "scripts" / "models"
PARAMETERS = {  # of the language model, as published
    "gemma3-1B": 1.0e9,
    "gemma3-4B": 3.88e9,
    "gemma3-12B": 11.77e9,
    "gemma3-27B": 27.0e9,
    "gemma4-31B": 30.7e9,
    "gemma4-26B-A4B": 25.2e9,
}
# All that the config.json of Gemma 3 27B says of its language model.
GEMMA_3_27B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "text_config": {
        "head_dim": 128,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "model_type": "gemma3_text",
        "num_attention_heads": 32,
        "num_hidden_layers": 62,
        "num_key_value_heads": 16,
        "query_pre_attn_scalar": 168,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}


def config(family, **fields):
    return {"model_type": family} | tiny.settings(family, **fields)


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_script_is_that_of_a_model_of_the_published_size(name):
    family, fields = released.MODELS[name]
    model = describe(config(family, **fields))
    assert (SCRIPTS / f"{name}.sh").read_text() == model_args_script(model)
    assert model.parameters == pytest.approx(PARAMETERS[name], rel=2e-3)


def test_what_a_released_gemma_3_leaves_unsaid():
    model = describe(GEMMA_3_27B)
    assert model.tied
    assert model.vocab == 262208
    assert [spec.window for spec in model.layer_specs[:7]] == [1024] * 5 + [None, 1024]
    assert (model.rope_theta, model.rope_scaling) == (1e6, {"rope_type": "linear", "factor": 8.0})
    assert (model.in_windowed_layers.rope_theta, model.in_windowed_layers.rope_scaling) == (1e4, {})
    assert model.attention_scale == 168**-0.5
    assert model.longest_context == 131072


def test_gemma_4_has_two_shapes_of_head_and_ends_in_a_full_layer():
    model = describe(config("gemma4", layer_types=["sliding_attention"] * 2))
    assert [spec.window for spec in model.layer_specs] == [12, None]
    assert (model.kv_heads, model.head_dim) == (2, 32)
    assert model.windowed == WindowedAttention(kv_heads=4, head_dim=16, rope_theta=1e4)
    assert cached_values(model, engine_split({}, 4)) == 2 * 16 + 2 * 32


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"attention_bias": True}, "attention_bias"),
        ("gemma3", {"sliding_window": None}, "sliding_window"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma3", {"rope_parameters": tiny.PLAIN_ROPE}, "under a type of layer"),
        ("gemma3", {"rope_parameters": {"sliding_attention": tiny.YARN}}, "rope_type='yarn'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"attention_k_eq_v": False}, "attention_k_eq_v"),
        ("gemma4", {"num_global_key_value_heads": None}, "lacks 'num_global_key_value_heads'"),
        ("gemma4", {"num_global_key_value_heads": 8}, "must divide"),
        ("gemma4", {"final_logit_softcapping": -1}, "final_logit_softcapping"),
        ("gemma4", {"rope_parameters": tiny.GEMMA_3["rope_parameters"]}, "only 'proportional'"),
    ],
)
def test_a_field_that_is_not_computed_is_refused_by_name(family, fields, message):
    with pytest.raises(UsageError, match=message):
        describe(config(family, **fields))


def test_embeddings_for_each_layer_are_refused_where_they_are_only_implied():
    implied = config("gemma4")
    del implied["text_config"]["hidden_size_per_layer_input"]
    with pytest.raises(UsageError, match="each layer has embeddings of its own"):
        describe(implied)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("gemma3", '--multimodal-keys {"image":"x"}', "gemma3 is trained on text"),
        ("gemma4", '--multimodal-keys {"image":"x"}', "gemma4 is trained on text"),
        ("gemma4", "--actor-num-gpus-per-node 4 --tensor-model-parallel-size 4", "2 key-value heads"),
        ("gemma4", "--sglang-quantization fp8", "for gemma4"),
        ("gemma4", "--rollout-num-gpus-per-engine 2 --sglang-moe-a2a-backend deepep", "layers for gemma4"),
        ("gemma3", "--speculate always", "sliding windows"),
    ],
)
def test_what_the_plan_refuses(family, flags, message):
    with pytest.raises(UsageError, match=message):
        plan_for(config(family), f"--colocate {flags}", machines(4))


def test_the_engine_of_gemma_4_can_record_routes_beside_a_users_overrides():
    overrides = '--sglang-json-model-override-args {"text_config":{"rms_norm_eps":1e-6}}'
    plan = plan_for(config("gemma4"), f"--colocate --use-rollout-routing-replay {overrides}", machines(1))
    (engine,) = plan.generation.engines
    (given,) = engine.server_flags["json-model-override-args"]
    assert json.loads(given) == {"text_config": {"num_experts_per_tok": 2, "rms_norm_eps": 1e-6}}
    assert DECODE_KERNELS in engine.server_flags
    assert SPECULATE not in engine.server_flags
