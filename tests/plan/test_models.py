"""What the Plan makes of LoRA, of the later families, and of groups of engines."""

import json

import pytest
import yaml

from slimerl.types.errors import UsageError
from testkit import tiny
from tests.plan.helpers import EXTERNAL, QWEN3_1_7B, machines, plan_for, plan_of

LORA, KL = "--lora-rank 4", "--use-kl-loss --kl-loss-coef 0.1"


def test_lora_needs_no_memory_for_a_reference_and_little_for_the_optimizer():
    whole, lora, with_kl = (
        plan_of(flags, machines(1)).memory["trainer"] for flags in ("", LORA, f"{LORA} {KL}")
    )
    assert with_kl == lora and lora.resident < whole.resident / 3


def test_an_engine_that_takes_the_adapter_loads_its_weights_and_keeps_them_when_offloaded():
    flags = plan_of(f"{LORA} --offload", machines(1)).generation.engines[0].server_flags
    assert "load-format" not in flags and {"enable-lora", "enable-weights-cpu-backup"} <= flags.keys()


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("qwen3", EXTERNAL, "external engines"),
        ("qwen3", "--ref-load other", "--ref-load"),
        ("qwen3", "--update-weight-transport disk", "disk"),
        ("deepseek_v3", "", "latent attention"),
        ("qwen3_5_moe", "", "a model with experts"),
        ("qwen3_next", "", "SGLang's layers for qwen3_next"),
        ("nemotron_h", "", "SGLang's layers for nemotron_h"),
    ],
)
def test_other_engines_get_merged_weights(family, flags, cause):
    plan = plan_of(f"{LORA} {flags}", family=family)
    assert not plan.adapter and "enable-lora" not in plan.generation.engines[0].server_flags
    assert any("merged weights" in note and cause in note for note in plan.notes)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("qwen3", "--lora-alpha 8", "needs --lora-rank"),
        ("glm4", f"{LORA} --lora-target-modules up_proj", "up_proj: this model has .* gate_up_proj"),
        ("qwen3_moe", f"{LORA} --lora-target-modules up_proj", "Routed experts take no adapter"),
        ("qwen3", f"{LORA} {KL} --ref-update-interval 2", "exclude each other"),
        ("qwen3", """--multimodal-keys '{"image": "x"}'""", "needs a model that takes images"),
        ("qwen3_5", "--tensor-model-parallel-size 2 --context-parallel-size 4", "4 linear key heads"),
        ("nemotron_h", "--tensor-model-parallel-size 2 --context-parallel-size 4", "4 Mamba groups"),
        ("nemotron_h", f"{LORA} --lora-target-modules out_proj", "out_proj: this model has .* in_proj"),
        ("nemotron_h", "--sglang-decode-attention-backend triton", "attention in a model's first layer"),
        ("nemotron_h", "--sglang-mamba-radix-cache-strategy extra_buffer", "wrong Mamba-2 states"),
        ("nemotron_h", "--speculate always", "Mamba-2 has one state for a request"),
        ("gpt_oss", "--expert-tensor-parallel-size 2", "experts have biases"),
    ],
)
def test_refusals(family, flags, message):
    with pytest.raises(UsageError, match=message):
        plan_of(flags, family=family)


def test_attention_with_data_parallelism_divides_the_heads_by_its_own_size():
    flags = "--rollout-num-gpus-per-engine 16 --sglang-dp-size 4"
    assert len(plan_of(f"{flags} --sglang-enable-dp-attention").generation.engines[0].slots) == 16
    with pytest.raises(UsageError, match="does not divide the model's heads"):
        plan_of(flags)


@pytest.fixture
def grouped(tmp_path):
    def plan(*models, flags="--colocate --actor-num-gpus-per-node 8"):
        (path := tmp_path / "engines.yaml").write_text(yaml.safe_dump({"sglang": list(models)}))
        model = tiny.config_only(tmp_path / "model")
        return plan_of(f"--sglang-config {path} --hf-checkpoint {model} {flags}", machines(8))

    return plan


def test_groups_have_their_own_sizes_options_and_models(grouped):
    frozen = {"name": "ref", "update_weights": False, "server_groups": [{"num_gpus": 1}]}
    groups = [
        {"worker_type": "placeholder", "num_gpus": 1},
        {"num_gpus": 4, "num_gpus_per_engine": 2, "overrides": {"page_size": 16, "enable_metrics": False}},
        {"num_gpus": 1},
    ]
    flags = "--colocate --actor-num-gpus-per-node 8 --sglang-enable-metrics"
    engines = grouped(frozen, {"name": "actor", "server_groups": groups}, flags=flags).generation.engines
    assert [[slot.index for slot in each.slots] for each in engines] == [[2, 3], [4, 5], [6], [0]]
    assert [each.transport for each in engines] == ["ipc", "ipc", "ipc", None]
    seen = ["page-size", "enable-metrics", "load-format", "enable-weights-cpu-backup"]
    assert [[name in each.server_flags for name in seen] for each in engines[1:]] == [
        [True, False, True, False],
        [False, True, True, False],
        [False, True, False, True],
    ]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"server_groups": [{"worker_type": "prefill", "num_gpus": 4}]}, "prefill split"),
        (
            {"server_groups": [{"num_gpus": 3, "num_gpus_per_engine": 2}]},
            "3 GPUs do not make whole engines of 2",
        ),
        ({"server_groups": [{"num_gpus": 1, "gpus": 2}]}, "server_groups.0.gpus"),
        ({"server_groups": [{"num_gpus": 1, "overrides": {"port": 1}}]}, "--sglang-port cannot be set"),
        ({"server_groups": [{"num_gpus": 1}], "update_weights": False}, "no engine for the policy"),
        ({"server_groups": [{"num_gpus": 1}], "update_weights": True, "model_path": "x"}, "drop model_path"),
    ],
)
def test_a_bad_group_is_refused_by_name(grouped, model, message):
    with pytest.raises(UsageError, match=message):
        grouped({"name": "actor"} | model)


@pytest.mark.parametrize(("family", "noted"), [("glm4_moe", True), ("qwen3_moe", False)])
def test_external_engines_whose_routers_could_go_stale_are_noted(family, noted):
    plan = plan_for({"model_type": family} | tiny.settings(family), EXTERNAL)
    assert any("routers ignore updates" in line for line in plan.notes) == noted


def test_external_engines_that_could_not_record_routes_are_noted():
    plan = plan_of(f"{EXTERNAL} --use-rollout-routing-replay", family="minimax_m2")
    assert any("cannot record these routes" in line for line in plan.notes)


@pytest.mark.parametrize("fields", ['{"rope_scaling":{}}', '{"text_config":{"rope_parameters":{}}}'])
def test_rope_is_not_changed_for_the_engines_alone(fields):
    flags = f"--sglang-json-model-override-args {fields}"
    with pytest.raises(UsageError, match="in the engines, but not in the trainer"):
        plan_for(QWEN3_1_7B, flags)
    assert plan_for(QWEN3_1_7B, f"{flags} --debug-rollout-only").generation


def test_an_engine_is_told_what_the_config_only_implies():
    config = {"model_type": "minimax_m2", "quantization_config": tiny.int4_config(actorder="weight")}
    (engine,) = plan_for(config | tiny.settings("minimax_m2")).generation.engines
    told = json.loads(*engine.server_flags["json-model-override-args"])
    assert (told["rotary_dim"], told["use_qk_norm"], told["quantization_config"]) == (8, True, None)


def test_qwen3_nexts_engine_keeps_the_shared_expert_apart():
    (engine,) = plan_of("", machines(1), family="qwen3_next").generation.engines
    assert "disable-shared-experts-fusion" in engine.server_flags


def test_nemotrons_engine_caches_states_only_at_the_ends_of_requests_and_keeps_sglangs_attention():
    config = {"model_type": "nemotron_h"} | tiny.settings("nemotron_h", head_dim=128)
    (engine,) = plan_for(config, "", machines(1)).generation.engines
    assert engine.server_flags["mamba-radix-cache-strategy"] == ("no_buffer",)
    assert "decode-attention-backend" not in engine.server_flags


def test_an_int4_checkpoint_cannot_be_its_own_draft():
    config = {"model_type": "glm4_moe", "quantization_config": tiny.int4_config()} | tiny.settings("glm4_moe")
    with pytest.raises(UsageError, match="an INT4 checkpoint cannot draft"):
        plan_for(config, "--sglang-speculative-algorithm EAGLE")


@pytest.mark.parametrize(("flags", "method"), [("", None), ("--sglang-quantization fp8", "fp8")])
def test_a_users_overrides_leave_the_engines_quantisation_as_planned(flags, method):
    config = QWEN3_1_7B | {"quantization_config": tiny.int4_config()}
    flags += ' --sglang-json-model-override-args {"max_position_embeddings":65536}'
    (engine,) = plan_for(config, flags).generation.engines
    told = json.loads(*engine.server_flags["json-model-override-args"])
    assert told["max_position_embeddings"] == 65536
    assert (told["quantization_config"] or {}).get("quant_method") == method
