"""SGLang's EAGLE draft gets the multi-token prediction layer as it trains, and more of it is accepted."""

import pytest

from testkit import mtp, tiny
from tests.e2e.harness import GAP, trained
from tests.gpu.jobs import DELTA_NET, DRAFT_EXPERTS, DRAFT_LATENT, EAGLE, ENGINE, FAMILIES, MARKS, SHAPE

pytestmark = MARKS

IPC = "--colocate"
BROADCAST = "--debug-single-gpu --rollout-num-gpus 1"
SIZES = {
    "mimo": {},
    "glm4_moe": DRAFT_EXPERTS,
    "deepseek_v3": DRAFT_EXPERTS | DRAFT_LATENT,
    "qwen3_5_moe": FAMILIES["qwen3_5_moe"],
}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("mimo", IPC, id="mimo-ipc"),
        pytest.param("mimo", BROADCAST, id="mimo-broadcast"),
        pytest.param("glm4_moe", f"{BROADCAST} --update-weight-mode delta", id="glm-delta"),
        pytest.param("deepseek_v3", IPC, id="deepseek-fp8"),
        pytest.param("qwen3_5_moe", f"{IPC} {DELTA_NET}", id="qwen3_5-ipc"),
    ],
)
def test_the_accepted_length_rises_as_the_layer_trains(tmp_path, family, flags):
    model = mtp.reciting_model(tmp_path / "model", family, **SHAPE | SIZES[family])
    if family == "deepseek_v3":
        tiny.quantise(model, (128, 128))
    job = f"{mtp.reciting_job(model, tmp_path)} --actor-num-gpus-per-node 1 {ENGINE} {EAGLE} {flags}"
    run = trained(tmp_path / "run", job)
    lengths = run.series("rollout/spec_accept_length")
    print(f"{family} {flags}: accepted {lengths}, losses {run.series('train/mtp_loss')}")
    print(f"gaps {run.series(GAP)}, whole updates {run.series('perf/whole_updates')}")
    assert lengths[0] < 1.3
    assert lengths[-1] > 2.5  # of 4 at most
    assert max(run.series(GAP)) < 0.05
