"""A delta leaves an engine's model as a whole update would, or the engine says that it needs everything."""

import os
import pkgutil
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from slimerl.algorithms import weight_delta
from slimerl.algorithms.weight_delta import checksum, decode
from slimerl.plan.process_settings import server_settings
from slimerl.types.delta import DELTA_TENSOR
from slimerl_sglang.delta_receiver import DeltaReceiver
from testkit import mtp, tiny
from testkit.deltas import delta_of, flat, nudged


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "scales": torch.rand(3, 2, generator=generator),
        "scale": torch.rand(1, 1, generator=generator),
        "matrix": torch.randn(90, 71, generator=generator).bfloat16(),
        "quantised": torch.randn(33, 7, generator=generator).to(torch.float8_e4m3fn),
    }


class Model(nn.Module):
    """Holds `weights()`, with the matrix transposed and in fp32."""

    def __init__(self, prepare=torch.t):
        super().__init__()
        self.prepare = prepare
        for name, tensor in weights().items():
            held = tensor.T.float() if name == "matrix" else tensor
            self.register_parameter(name, nn.Parameter(held, requires_grad=False))

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name == "scale":
                self.scale.fill_(tensor.item())
            else:
                getattr(self, name).data.copy_(self.prepare(tensor) if name == "matrix" else tensor)


def opened(model, delta):
    receiver = DeltaReceiver(model)
    receiver.seal("old")
    assert receiver.open("old", [int(checksum(delta))]) is None
    return receiver


@pytest.mark.parametrize("share", [0.001, 0.05, 0.2, 1])
def test_a_delta_gives_the_bits_of_a_whole_update(share, monkeypatch):
    monkeypatch.setattr(weight_delta, "CHUNK", 2000)
    new = nudged(weights(), share)
    new["matrix"][0, :3] = torch.tensor([-0.0, torch.inf, torch.nan])
    delta = delta_of(weights(), new)
    whole = Model()
    whole.load_weights(new.items())

    model = Model()
    receiver = opened(model, delta)
    for _ in range(2):  # as when a broadcast starts over
        model.load_weights([(DELTA_TENSOR, delta)])
    assert receiver.close("new") is None
    assert torch.equal(flat(model.state_dict()), flat(whole.state_dict()))
    assert len(delta) < len(flat(new)) * min(2 * share, 1) + 400  # the header
    assert receiver.open("new", []) is None


def test_gaps_of_any_length_and_no_change():
    old = {"row": torch.zeros(3000, dtype=torch.bfloat16)}
    assert not len(delta_of(old, old))
    positions = [0, 1, 255, 510, 766, 1023, 1534, 1536, 2999]  # gaps of 253 to 256, and of 510
    new = {"row": old["row"].index_fill(0, torch.tensor(positions), -0.0)}  # equal as numbers
    (change,) = decode(delta_of(old, new))
    assert change.changed.nonzero().flatten().tolist() == positions


def test_a_checksum_sees_order_and_the_last_byte():
    data = torch.arange(43, dtype=torch.uint8)
    others = [data.roll(8), data.index_fill(0, torch.tensor(42), 0), data[1:]]
    assert len({int(checksum(each)) for each in (data, *others)}) == 4
    assert checksum(data[3:]) == checksum(data[3:].clone())


def test_another_base_is_refused_and_left_alone():
    delta = delta_of(weights(), nudged(weights(), 0.05))
    model = Model()
    receiver = DeltaReceiver(model)
    assert "other weights" in receiver.open("old", [])  # as in an engine that has just started

    receiver.seal("older")
    assert "other weights" in receiver.open("old", [])

    receiver.seal("old")
    model.matrix[5, 5] += 1
    before = flat(model.state_dict())
    assert "matrix has changed" in receiver.open("old", [int(checksum(delta))])
    model.load_weights([(DELTA_TENSOR, delta)])
    assert "matrix has changed" in receiver.close("new")
    assert torch.equal(flat(model.state_dict()), before)


def test_half_a_delta_is_no_base(tmp_path):
    delta = delta_of(weights(), nudged(weights(), 0.05))
    receiver = opened(Model(), delta)
    assert "did not arrive" in receiver.close("new")
    assert receiver.open("old", [])
    assert receiver.open("new", [])

    receiver = opened(Model(), delta)
    receiver.read([str(tmp_path / "part")])
    assert "cannot read" in receiver.close("new")

    for length, refusal in ((len(delta) - 3, "a part of the delta arrived damaged"), (len(delta), None)):
        (tmp_path / "part").write_bytes(delta[:length].numpy().data)
        receiver = opened(Model(), delta)
        receiver.read([str(tmp_path / "part")])
        assert receiver.close("new") == refusal


@pytest.mark.parametrize(
    ("prepare", "refusal"),
    [(lambda x: x.T.cumsum(0), "cumsum"), (lambda x: torch.zeros(71, 90).copy_(x.T), "does not hold")],
)
def test_a_loader_that_needs_every_element_is_refused(prepare, refusal):
    delta = delta_of(weights(), nudged(weights(), 0.05))
    model = Model(prepare)
    receiver = opened(model, delta)
    model.load_weights([(DELTA_TENSOR, delta)])
    assert refusal in receiver.close("new")


@pytest.mark.e2e
@pytest.mark.slow
def test_the_loader_of_every_family_on_two_ranks(tiny_model, tmp_path):
    cases = [str(tiny_model(family)) for family in tiny.FAMILIES]
    cases.append(str(tiny_model("deepseek_v3", q_lora_rank=24)))
    cases.append(f"{tiny_model('qwen3_moe')} --ep-size 2")
    cases.append(f"{tiny_model('qwen3_moe')} --enable-dp-attention --dp-size 2")
    for family in ("glm4_moe", "glm4_moe_lite", "deepseek_v3", "qwen3_5_moe", "qwen3_next"):
        cases.append(str(mtp.add_layer(shutil.copytree(tiny_model(family), tmp_path / family))))
    drafts = ["mimo_mtp", "qwen3_5_mtp", "qwen3_next_mtp"]
    drafts += ["glm4_moe_nextn", "glm4_moe_lite_nextn", "deepseek_nextn"]
    used = {*tiny.FAMILIES, *drafts, "deepseek_v2", "gemma3_causal", "gemma3_mm", "gemma4_mm"}
    models = pkgutil.iter_modules([f"{find_spec('sglang').submodule_search_locations[0]}/srt/models"])
    unused = {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(each.name for each in models if each.name not in used)}
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.loaders", *cases],
        env=os.environ | server_settings("cpu", threads=1).variables | unused,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.stdout.count("equal: ") == len(cases), result.stdout + result.stderr
