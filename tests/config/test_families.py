"""config.json as the families' makers write it, and fields that the trainer does not compute."""

import re

import pytest

from slimerl.config.hub import read_architecture
from slimerl.types.errors import UsageError
from slimerl_megatron.models import describe
from testkit import oracle, released, tiny

QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "hidden_act": "silu"}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def test_fields_that_change_nothing_are_accepted():
    idle = {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 21, "use_mrope": False}
    idle |= {"attention_dropout": 0.1, "pretraining_tp": 2, "rope_scaling": None, "head_dim": None}
    model = describe(tiny.SIZES | QWEN2 | idle)
    assert model == describe(tiny.SIZES | QWEN2)
    assert (model.sliding_window, model.qkv_bias, model.head_dim) == (None, True, 8)


def test_yarn_as_qwens_model_cards_give_it():
    model = describe(tiny.SIZES | QWEN2 | {"rope_scaling": YARN, "rope_theta": 1e6})
    assert (model.rope_theta, model.rope_scaling["rope_type"]) == (1e6, "yarn")


def test_a_mistral_without_a_window():
    assert describe(tiny.SIZES | {"model_type": "mistral", "sliding_window": None}).sliding_window is None


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("nemotron-h-8B", 8.1),
        ("nemotron-nano-9B-v2", 8.9),
        ("nemotron3-nano-30B-A3B", 31.6),
        ("nemotron3-super-120B-A12B", 120.7),
    ],
)
def test_a_released_nemotron_has_its_size_and_no_rope(name, billions):
    family, sizes = released.MODELS[name]
    idle = {"rope_theta": 10000, "partial_rotary_factor": 1.0, "time_step_limit": [0.0, float("inf")]}
    model = describe(sizes | idle | {"model_type": family, "use_mamba_kernels": True, "time_step_min": 0.001})
    assert (round(model.parameters / 1e9, 1), model.rotary_dim, model.implied_fields) == (billions, 0, {})


def test_sglang_is_told_mambas_groups_under_both_of_its_names():
    config = {"model_type": "nemotron_h"} | tiny.settings("nemotron_h")
    assert describe(config).implied_fields == {"mamba_n_groups": 4}
    assert describe(config | {"n_groups": None, "mamba_n_groups": 4}).implied_fields == {"n_groups": 4}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"dual_chunk_attention_config": {"chunk_size": 256}}, "dual_chunk_attention_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": YARN | {"mscale": 0.7}}, "mscale"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e6}}, "hides the rope_theta"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"vocab_size": None}, "lacks 'vocab_size'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"model_type": "qwen3", "architectures": None, "attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen3_moe", "architectures": None, "mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_refused_by_name(fields, named):
    with pytest.raises(UsageError, match=named):
        describe(tiny.SIZES | QWEN2 | fields)


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("qwen3_5", {"layer_types": ["full_attention"] * 2}, "disagrees with full_attention_interval=2"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"linear_num_value_heads": 6}, "linear_num_key_heads"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("glm4", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("glm4_moe", {"n_group": 5}, "n_group"),
        ("glm4_moe_lite", {"first_k_dense_replace": 0}, "mlp_layer_types"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen3_next", {"layer_types": ["full_attention"] * 2}, "disagrees with full_attention_interval=2"),
        ("qwen3_next", {"rope_parameters": YARN}, "move it to rope_scaling"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_next", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("minimax_m2", {"rotary_dim": 4}, "partial_rotary_factor=0.5, .* disagrees with rotary_dim=4"),
        ("minimax_m2", {"use_qk_norm": False}, "use_qk_norm"),
        ("minimax_m2", {"use_routing_bias": False}, "use_routing_bias"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("phi3", {"rope_scaling": {"type": "longrope"}, "partial_rotary_factor": 0.75}, "what follows it"),
        ("nemotron_h", {"hybrid_override_pattern": "M*G"}, "hybrid_override_pattern may hold only"),
        ("nemotron_h", {"hybrid_override_pattern": "M-M-"}, "needs .* a layer of attention"),
        ("nemotron_h", {"layers_block_type": ["mamba", "attention"]}, "disagrees with layers_block_type"),
        ("nemotron_h", {"mamba_n_groups": 2}, "mamba_n_groups=2 disagrees with n_groups=4"),
        ("nemotron_h", {"n_groups": 3}, "n_groups does not divide"),
        ("nemotron_h", {"time_step_limit": [0.001, 100]}, "time_step_limit"),
        ("nemotron_h", {"attention_head_dim": 64}, "attention_head_dim"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"use_conv_bias": False}, "use_conv_bias"),
        ("nemotron_h", {"residual_in_fp32": True}, "residual_in_fp32"),
        ("nemotron_h", {"sliding_window": 12}, "sliding_window"),
        ("nemotron_h", {"n_shared_experts": 2}, "n_shared_experts"),
        ("phi3", {"rope_scaling": YARN}, "what follows it"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type='linear'"),
    ],
)
def test_what_a_family_does_not_compute_is_refused_by_name(family, fields, named):
    with pytest.raises(UsageError, match=named):
        describe({"model_type": family} | tiny.settings(family, **fields))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (tiny.int4_config() | {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        (tiny.int4_config() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (tiny.int4_config() | {"config_groups": {"a": {"input_activations": {}}}}, "input_activations"),
        (tiny.int4_config() | {"config_groups": {"W4A16": ["Linear"]}}, "in place of settings"),
        (tiny.int4_config(num_bits=8), "num_bits=8"),
        (tiny.int4_config(symmetric=False), "symmetric=False"),
        (tiny.int4_config(actorder="group"), "actorder='group'"),
        ({"quant_method": "awq", "bits": 4}, "'awq'"),
    ],
)
def test_other_forms_of_int4_are_refused_by_name(settings, named):
    with pytest.raises(UsageError, match=named):
        describe(tiny.SIZES | QWEN2 | {"quantization_config": settings})


def test_int4_as_older_releases_of_compressed_tensors_saved_it():
    settings = tiny.int4_config() | {"quantization_status": "frozen"}
    assert describe(tiny.SIZES | QWEN2 | {"quantization_config": settings}).quantised == "int4"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "glm_moe_dsa"}, "sparse attention"),
        ({"model_type": "deepseek_v32"}, "sparse attention"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "index_topk=2048 .* sparse attention"),
        ({"model_type": "gemma4", "text_config": {"hidden_size_per_layer_input": 256}}, "pipeline stages"),
        ({"model_type": "gemma4", "text_config": {"num_kv_shared_layers": 18}}, "share their keys"),
        ({"model_type": "olmo3"}, "YaRN"),
        ({"model_type": "smollm3"}, "SGLang has no model"),
    ],
)
def test_a_model_that_is_left_out_is_refused_with_the_reason(config, reason):
    with pytest.raises(UsageError, match=reason):
        describe(config)


@pytest.mark.e2e
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_parameter_count_is_that_of_the_checkpoint(tiny_model, family):
    tensors = oracle.tensors(tiny_model(family)).items()
    matrices = [
        x
        for name, x in tensors
        if x.ndim > 1 and not re.search("visual|mtp|vision|multi_modal|conv1d|_bias", name)
    ]
    assert read_architecture(tiny_model(family)).parameters == sum(x.numel() for x in matrices)


@pytest.mark.e2e
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_token_costs_two_flops_for_each_weight_that_it_passes(tiny_model, family):
    model = read_architecture(tiny_model(family))
    uncounted = r"visual|mtp|vision|modal|conv1d|_bias|embed|lm_head|gate\.|router"
    delta_state = tiny.DELTA_NET["linear_key_head_dim"] * tiny.DELTA_NET["linear_value_head_dim"]
    products = 0
    for name, tensor in oracle.tensors(tiny_model(family)).items():
        if tensor.ndim > 1 and not re.search(uncounted, name):
            share = model.experts_per_token / model.experts if ".experts." in name else 1
            products += share * tensor.numel()
        if name.endswith("linear_attn.A_log"):  # each head reads its state twice, and writes it
            products += 3 * len(tensor) * delta_state
        if name.endswith("mixer.A_log"):  # Mamba-2 reads it once
            products += 2 * len(tensor) * tiny.MAMBA["ssm_state_size"] * tiny.MAMBA["mamba_head_dim"]
    assert model.forward_flops(tokens=1, attended=0, loss_tokens=0) == pytest.approx(2 * products)


@pytest.mark.parametrize(
    ("quirk", "families"),
    [
        ("takes_transformer_engine", {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "phi3"}),
        (
            "has_draft_layer",
            {"mimo", "qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3"},
        ),
        ("engine_ignores_window", {"mistral", "phi3"}),
        ("engine_misplaces_routes", {"minimax_m2", "nemotron_h"}),
        ("engine_refuses_triton", {"nemotron_h"}),
        ("engine_has_stale_routers", {"glm4_moe", "glm4_moe_lite", "gemma4"}),
        ("engine_needs_query_rank", {"glm4_moe_lite"}),
        ("engine_refuses_flashinfer", {"qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt_oss", "gemma4"}),
    ],
)
def test_a_family_has_only_the_quirks_that_it_declares(quirk, families):
    models = [describe(tiny.SIZES | more | {"model_type": name}) for name, more in tiny.FAMILIES.items()]
    assert {model.family for model in models if getattr(model.quirks, quirk)} == families
