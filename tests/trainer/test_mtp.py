"""The multi-token prediction layer trains as a plain reference does, and the policy as if it had none."""

import functools
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from slimerl.checkpoint.stored_model import find_stored_model
from slimerl.launch.export import export_setup
from slimerl.types.errors import UsageError
from testkit import mtp, oracle, ranks, tiny
from testkit.ranks import CP, EP, PP, TP

pytestmark = pytest.mark.e2e
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

SCALE = 5  # so that the layer's gradient is clipped, and would change the policy's clipping
SMALL = "--max-tokens-per-gpu 48 --log-probs-chunk-size 16"
MTP = f"--enable-mtp-training --mtp-loss-scaling-factor {SCALE} {SMALL}"


def rollout(seed):
    """The first group has prompts of one token, so the layer cannot predict their first replies."""
    samples = oracle.rollout(seed, sizes=(4, 3, 4))
    for sample in samples[:4]:
        sample.tokens = [1, *sample.tokens[-sample.response_length :]]
    return samples


ROLLOUTS = [rollout(0), rollout(1)]


@pytest.fixture(scope="module")
def with_layer(tmp_path_factory):
    @functools.cache
    def build(family):
        folder = tiny.model(tmp_path_factory.mktemp(family), family)
        return folder if family == "mimo" else mtp.add_layer(folder)

    return build


@functools.cache
def reference(model, first=0):
    return mtp.train(model, ROLLOUTS, SCALE, first)


def assert_exported(expected, export, model):
    assert oracle.weight_error(expected.policy, export) < 1e-4
    assert mtp.weight_error(expected.layer, export) < 1e-4
    assert mtp.weight_error(expected.layer, model) > 5e-4
    assert oracle.tensors(export).keys() == oracle.tensors(model).keys()


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("mimo", ""),
        slow("mimo", f"{TP} {PP} --recompute-granularity full"),
        slow("glm4_moe", f"{PP} {CP} {EP} --use-routing-replay"),
        slow("glm4_moe_lite", f"{TP} {CP} {EP}"),
        slow("deepseek_v3", "--disable-prefix-sharing"),
        slow("qwen3_5", f"{TP} {PP} --sequence-parallel"),
        slow("qwen3_5_moe", ""),
        slow("qwen3_next", EP),
    ],
)
def test_two_steps_equal_the_reference(with_layer, tmp_path, family, flags):
    model = with_layer(family)
    metrics = ranks.train(model, f"{MTP} {flags}", ROLLOUTS, tmp_path)
    expected = reference(model)
    assert min(expected.norms) > 1
    assert [step["train/mtp_loss"] for step in metrics] == pytest.approx(expected.losses, rel=1e-4)
    assert [step["train/mtp_grad_norm"] for step in metrics] == pytest.approx(expected.norms, rel=1e-4)
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(expected.policy_norms, rel=1e-4)
    assert_exported(expected, tmp_path, model)
    if family == "deepseek_v3":
        exported = oracle.tensors(tmp_path)
        assert torch.equal(exported["model.layers.2.shared_head.head.weight"], exported["lm_head.weight"])
        assert torch.equal(
            exported["model.layers.2.embed_tokens.weight"], exported["model.embed_tokens.weight"]
        )


def test_the_flops_include_the_layer(with_layer):
    model = with_layer("mimo")
    samples = [replace(sample, loss_mask=None) for sample in oracle.rollout(0, sizes=[3])]
    (step,) = ranks.train(model, "--enable-mtp-training --disable-prefix-sharing", [samples])
    tokens = sum(len(sample.tokens) - 1 for sample in samples)
    pairs = sum(place for sample in samples for place in range(1, len(sample.tokens)))
    loss_tokens = sum(sample.response_length for sample in samples)
    tensors = oracle.tensors(model)
    weights = sum(x.numel() for name, x in tensors.items() if x.ndim > 1 and "layers" in name)
    queries = sum(len(x) for name, x in tensors.items() if name.endswith("q_proj.weight"))
    head = tensors["model.embed_tokens.weight"].numel()
    products = 3 * (weights * tokens + 2 * queries * pairs) + (3 + 2) * head * loss_tokens
    flops = 1e12 * step["perf/actor_train_tflops"] * step["perf/actor_train_time"]
    assert flops == pytest.approx(2 * products)


def convert(setup, folder):
    from slimerl_megatron import conversion

    conversion.convert(setup, folder, adapter_only=False)


@pytest.mark.slow
def test_a_trained_layer_is_resumed_in_another_layout_and_never_lost(with_layer, tmp_path):
    model = with_layer("glm4_moe")
    first = tmp_path / "first"
    second = tmp_path / "second"
    ranks.train(model, f"{MTP} {PP}", ROLLOUTS[:1], save=first)
    ranks.train(model, f"{MTP} {TP} {EP}", ROLLOUTS[1:], resume=first, first=1, save=second)
    stored = find_stored_model(second, hf_checkpoint=str(model))
    ranks.on_ranks(1, convert, export_setup(stored, tmp_path / "export"), tmp_path / "export")
    assert_exported(reference(model), tmp_path / "export", model)
    with pytest.raises(UsageError, match="only a run with --enable-mtp-training keeps"):
        ranks.train(model, "", ROLLOUTS[1:], resume=first, first=1)


def test_the_layer_begins_to_train_from_a_checkpoint_without_it(with_layer, tmp_path):
    model = with_layer("mimo")
    ranks.train(model, "", ROLLOUTS[:1], save=tmp_path / "saved")
    ranks.train(model, MTP, ROLLOUTS[1:], tmp_path / "export", resume=tmp_path / "saved", first=1)
    assert_exported(reference(model, first=1), tmp_path / "export", model)


@pytest.mark.slow
def test_a_head_start_scales_the_layers_gradient_too(with_layer):
    model = with_layer("mimo")
    setup = ranks.set_up(model, f"{MTP} --rollout-batch-size 3 --n-samples-per-prompt 4", 1)
    trainer = replace(setup.plan.trainer, head_start=True)
    setup = replace(setup, plan=replace(setup.plan, trainer=trainer))
    (step,) = ranks.on_ranks(1, functools.partial(ranks.train_on_this_rank, early=2), setup, ROLLOUTS[:1])
    assert step["perf/head_start_groups"] == 2
    assert step["train/mtp_loss"] == pytest.approx(reference(model).losses[0], rel=1e-4)
    assert step["train/mtp_grad_norm"] == pytest.approx(reference(model).norms[0], rel=1e-4)


def sent_tensors(setup):
    from slimerl_megatron.trainer import MegatronTrainer

    buckets = MegatronTrainer(setup).sender.gathered
    sent = {}
    for bucket in range(buckets.count):
        buckets.gather(bucket)
        sent |= {name: (x.dtype, x.shape) for name, x in buckets.tensors(bucket).items()}
    return sent


@pytest.mark.parametrize("updates_drafts", [True, slow(False)])
def test_an_update_in_fp8_has_the_layer_as_a_release_stores_it(with_layer, tmp_path, updates_drafts):
    model = shutil.copytree(with_layer("deepseek_v3"), tmp_path / "model")
    tiny.quantise(model, (128, 128))
    setup = ranks.set_up(model, MTP, 1)
    generation = SimpleNamespace(fp8=True, updates_drafts=updates_drafts)
    sent = ranks.on_ranks(1, sent_tensors, replace(setup, plan=replace(setup.plan, generation=generation)))
    prefix = "model.layers.2."
    left_out = (f"{prefix}embed_tokens", f"{prefix}shared_head.head") if updates_drafts else prefix
    stored = oracle.tensors(model).items()
    assert sent == {name: (x.dtype, x.shape) for name, x in stored if not name.startswith(left_out)}
