"""Checkpoints as their makers store them: quantised, with stacked experts, and with untrained parts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from slimerl.types.errors import UsageError
from slimerl_megatron.stored_tensors import open_tensors
from testkit import oracle, ranks, tiny
from testkit.ranks import EP, PP, TP

pytestmark = pytest.mark.e2e


def assert_same(folder, expected):
    found = oracle.tensors(folder)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


@pytest.mark.parametrize(
    ("family", "extra"), [("qwen3_5", "mtp.fc.weight"), ("glm4_moe", "model.layers.2.eh_proj.weight")]
)
def test_an_export_keeps_what_is_not_trained(tiny_model, tmp_path, family, extra):
    model = shutil.copytree(tiny_model(family), tmp_path / "model")
    tensors = oracle.tensors(model) | {extra: torch.randn(3, 5).bfloat16()}
    save_file(tensors, model / "model.safetensors")
    ranks.train(model, f"{TP} {PP}", [], tmp_path / "export")
    assert_same(tmp_path / "export", tensors)
    for name in tiny.PROCESSORS if family == "qwen3_5" else ():
        assert (tmp_path / "export" / name).read_bytes() == (model / name).read_bytes()


def test_stacked_experts_load_as_separate_ones_do(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("qwen3_5_moe"), tmp_path / "model")
    stacked = {name: x.clone() for name, x in oracle.load(model).state_dict().items()}
    assert stacked["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 32, 32)
    save_file(stacked, model / "model.safetensors")
    ranks.train(model, f"{EP} --expert-tensor-parallel-size 2", [], tmp_path / "export")
    assert oracle.weight_error(oracle.load(tiny_model("qwen3_5_moe")), tmp_path / "export") == 0


@pytest.mark.slow
def test_transposed_experts_load_either_way_and_are_exported_as_released(tiny_model, tmp_path):
    released = oracle.tensors(tiny_model("qwen3_vl_moe"))
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    assert released[name].shape == (4, 32, 48)
    model = shutil.copytree(tiny_model("qwen3_vl_moe"), tmp_path / "model")
    tiny.transpose_experts(model)  # back to how transformers saves them
    ranks.train(model, f"{TP} --expert-tensor-parallel-size 2", [], tmp_path / "export")
    assert_same(tmp_path / "export", released)


def test_fp8_loads_with_partial_blocks_and_slices_that_start_inside_one(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("deepseek_v3"), tmp_path / "model")
    meant = tiny.quantise(model)
    tiny.edit_config(model, auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})  # as released
    ranks.train(model, f"{TP} {EP}", [], tmp_path / "export")
    assert_same(tmp_path / "export", meant)
    exported = AutoConfig.from_pretrained(tmp_path / "export", trust_remote_code=True)
    assert not hasattr(exported, "quantization_config")
    tiny.edit_config(model, model_type="kimi_k2")  # which only its own code loads
    ranks.train(model, "", [], tmp_path / "kimi")
    assert "auto_map" in json.loads((tmp_path / "kimi/config.json").read_text())
    save_file(
        {k: x for k, x in oracle.tensors(model).items() if "o_proj.weight_scale" not in k},
        model / "model.safetensors",
    )
    with pytest.raises(UsageError, match=r"o_proj\.weight in .* is in FP8, but lacks its scales"):
        ranks.train(model, "", [])


@pytest.mark.parametrize(
    ("names", "weights", "flags"),
    [
        (r"\.experts\.", {"group_size": 8}, f"{EP} --expert-tensor-parallel-size 2"),  # 12 units a rank
        ("layers", {"strategy": "channel", "group_size": None}, ""),
    ],
)
def test_int4_loads_as_compressed_tensors_reads_it(tiny_model, tmp_path, names, weights, flags):
    model = shutil.copytree(tiny_model("qwen3_moe", moe_intermediate_size=24), tmp_path / "model")
    meant = tiny.pack_int4(model, names, **weights)
    ranks.train(model, flags, [], tmp_path / "export")
    assert_same(tmp_path / "export", meant)
    assert "quantization_config" not in json.loads((tmp_path / "export/config.json").read_text())


def test_int4_whose_scales_do_not_fit_its_config_is_refused(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "model")
    tiny.pack_int4(model, group_size=8)
    tiny.edit_config(model, quantization_config=tiny.int4_config(group_size=16))
    with pytest.raises(UsageError, match=r"weight_packed in .* lacks scales that fit"), open_tensors(model):
        pass


def test_minimax_as_released_is_exported_as_transformers_must_read_it(tiny_model, tmp_path):
    """The release is in FP8 and has only rotary_dim, so transformers would rotate whole heads."""
    model = shutil.copytree(tiny_model("minimax_m2"), tmp_path / "model")
    meant = tiny.quantise(model)
    tiny.edit_config(model, rope_parameters=None, rope_theta=500.0, rotary_dim=8)
    ranks.train(model, "", [], tmp_path / "export")
    assert_same(tmp_path / "export", meant)
    rope = oracle.load(tmp_path / "export").model.rotary_emb
    assert torch.equal(rope.inv_freq, oracle.load(tiny_model("minimax_m2")).model.rotary_emb.inv_freq)


def test_mxfp4_loads_as_transformers_reads_it(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("gpt_oss", intermediate_size=64), tmp_path / "model")
    meant = tiny.give_mxfp4_experts(model)
    ranks.train(model, EP, [], tmp_path / "export")
    assert_same(tmp_path / "export", meant)
