"""The estimate of a trainer's memory, against what its layers were seen to allocate."""

import json
from dataclasses import replace

import pytest

from slimerl.plan.activations import tower_activations
from slimerl.plan.memory import trainer_memory
from testkit import released
from tests.plan.helpers import MODELS, machines, plan_for

LORA, RECOMPUTE = "--lora-rank 32", "--recompute-granularity full"


def estimate(folder, name, flags, chunk, **sizes):
    config = json.loads((released.config_only(folder, name, **sizes) / "config.json").read_text())
    plan = plan_for(config, flags)
    return trainer_memory(plan.model, plan.trainer, "cuda", chunk, 0)


@pytest.mark.parametrize(
    ("name", "layers", "flags", "values"),
    [
        ("qwen2.5-7B", 2, "", 186_120),
        ("qwen3-0.6B", 2, "", 50_536),
        ("qwen3-0.6B", 2, RECOMPUTE, 34_110),
        ("glm4-9B", 2, "", 163_982),
        ("qwen3-30B-A3B", 2, "", 141_993),
        ("qwen3-30B-A3B", 2, RECOMPUTE, 96_743),
        ("moonlight", 3, "", 195_827),
        ("gpt-oss-20B", 2, "", 208_830),
        ("qwen3.5-0.8B", 4, f"{LORA} {RECOMPUTE}", 47_916),
    ],
)
def test_the_values_that_a_token_takes(tmp_path, name, layers, flags, values):
    """Those with experts or delta nets are peaks on a Hopper card.

    The others are the peak in torch's profiler on a CPU in bf16, without what lives only inside one kernel.
    """
    memory = estimate(
        tmp_path, name, f"--max-tokens-per-gpu 1024 {flags}", 1, num_hidden_layers=layers, vocab_size=128
    )
    assert 0.97 < memory.working / (2 * 1024 * values) < 1.1


@pytest.mark.parametrize(
    ("name", "layers", "tokens", "flags", "gib"),
    [
        ("qwen3-0.6B", 28, 16384, "", 26.60),
        ("qwen3-0.6B", 28, 32768, RECOMPUTE, 13.76),
        ("qwen3-8B", 8, 16384, f"{LORA} --fp8-format hybrid", 19.26),
        ("qwen3-30B-A3B", 4, 32768, "", 67.05),
        ("qwen3.5-0.8B", 24, 32768, "", 46.24),
    ],
)
def test_peaks_on_an_h200(tmp_path, name, layers, tokens, flags, gib):
    flags = f"--max-tokens-per-gpu {tokens} {flags}"
    memory = estimate(tmp_path, name, flags, 2048, num_hidden_layers=layers)
    assert 0.97 < memory.peak / (gib * 2**30) < 1.1


def test_transformer_engine_also_keeps_what_our_layers_compute_again(tmp_path):
    ours, its = (
        estimate(tmp_path, "qwen3-1.7B", f"--max-tokens-per-gpu 1024 --transformer-impl {layers}", 1).working
        for layers in ("local", "transformer_engine")
    )
    assert its - ours == 2 * 1024 * 28 * (2 * 2048 + 6144)


def _plan(folder, name, flags):
    return plan_for(json.loads((released.config_only(folder, name) / "config.json").read_text()), flags)


def test_a_custom_loss_pays_for_the_logits_of_all_tokens(tmp_path):
    long = f"--max-tokens-per-gpu 32768 --rollout-max-context-len 32768 {RECOMPUTE}"
    custom = "--loss-type custom_loss --custom-loss-function-path my.loss"
    plain, with_logits = (_plan(tmp_path, "qwen3-8B", flags) for flags in (long, f"{long} {custom}"))
    logits = 4 * 32768 * 151936  # 18.5 GiB
    assert 3 * logits < with_logits.memory["trainer"].working - plain.memory["trainer"].working <= 4 * logits


def test_a_custom_loss_gets_the_micro_batch_that_fits(tmp_path):
    custom = "--loss-type custom_loss --custom-loss-function-path my.loss --rollout-max-response-len 512"
    plan = _plan(tmp_path, "qwen3-1.7B", custom)
    assert 4096 < plan.trainer.packing.max_tokens < 16384
    assert not plan.warnings


@pytest.mark.parametrize(("flags", "each"), [("", 14), ("--no-save-optim", 2), ("--save-hf e", 16)])
def test_an_asynchronous_save_holds_a_copy_on_the_host(tmp_path, flags, each):
    saves = ("--save s", f"--save s --async-save {flags}")
    plain, in_background = (_plan(tmp_path, "qwen3-1.7B", save) for save in saves)
    assert (
        in_background.memory["trainer"].host - plain.memory["trainer"].host == each * plain.model.parameters
    )


@pytest.mark.parametrize(("trained", "kept"), [(False, 0), (True, 18.4)])
def test_the_values_that_a_patch_takes_in_the_tower(trained, kept):
    """The figures are from torch's profiler on a CPU in bf16, in widths, for a tower of three blocks."""
    tower = replace(MODELS["qwen3_vl"].vision, blocks=3, width=288, units=1076)
    values = tower_activations(tower, trained)
    assert values.kept / (4 * 288) == pytest.approx(kept, rel=0.03)
    assert values.passing / (4 * 288) == pytest.approx(23.3, rel=0.03)


def test_images_make_the_micro_batch_smaller(tmp_path):
    job = f"{RECOMPUTE} --context-parallel-size 8 --actor-num-gpus-per-node 8 --colocate"
    with_images = f'{job} --multimodal-keys {{"image":"images"}}'
    config = json.loads((released.config_only(tmp_path, "qwen3-vl-2B") / "config.json").read_text())
    del config["vision_config"]  # so that the tower has its released size
    text, frozen, trained = (
        plan_for(config, flags, machines(8)).trainer.packing.max_tokens
        for flags in (job, with_images, f"{with_images} --train-vision-tower")
    )
    assert text > frozen > trained


@pytest.mark.parametrize(
    ("flags", "gib"),
    [
        ("", 2 * 151936 * 4096 * 2 / 2**30),  # the embedding is larger than a bucket
        (f"--update-weight-buffer-size {4 << 30} --tensor-model-parallel-size 2", 12),
        (LORA, 0),
    ],
)
def test_an_update_holds_two_buckets_and_the_pieces_of_one(tmp_path, flags, gib):
    config = json.loads((released.config_only(tmp_path, "qwen3-8B") / "config.json").read_text())
    memory = plan_for(config, f"--actor-num-gpus-per-node 2 {flags}", machines(4)).memory["trainer"]
    assert memory.update == gib * 2**30
    assert memory.peak >= memory.resident + memory.update
