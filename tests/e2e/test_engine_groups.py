"""--sglang-config with real engines: groups of two sizes, and a frozen model that a plug-in asks."""

import pytest
import torch
import yaml

from tests import oracle
from tests.e2e.harness import assert_in_step, dumped, dumping, grpo, trained

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


async def reward(args, sample):
    """The frozen model's log-prob of the last token."""
    from slime.rollout.sglang_rollout import get_model_url
    from slime.utils.http_utils import post

    request = {"input_ids": sample.tokens, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    reply = await post(get_model_url(args, "judge"), request | {"logprob_start_len": 0})
    return reply["meta_info"]["input_token_logprobs"][-1][0]


def test_the_policys_engines_are_updated_and_the_frozen_one_is_not(tiny_model, tmp_path):
    groups = [
        {"num_gpus": 2, "num_gpus_per_engine": 2},
        {"num_gpus": 1, "overrides": {"max_running_requests": 7}},
    ]
    judge = {"name": "judge", "model_path": str(tiny_model("llama")), "server_groups": [{"num_gpus": 1}]}
    (path := tmp_path / "engines.yaml").write_text(
        yaml.safe_dump({"sglang": [judge, {"name": "actor", "server_groups": groups}]})
    )
    flags = f"--sglang-config {path} --custom-rm-path {__file__}:reward {dumping(tmp_path)}"
    assert_in_step(trained(tmp_path, f"{grpo(tiny_model(), tmp_path, 2)} {flags}"), 2)
    assert "max_running_requests=7" in (tmp_path / "logs/engine-1.log").read_text()
    samples, network = dumped(tmp_path, 2)[1], oracle.load(tiny_model("llama"))
    assert {sample.engine for sample in samples} == {"engine-0", "engine-1"}
    with torch.no_grad():
        expected = [float(oracle.log_probs(network, sample)[0][-1]) for sample in samples]
    assert [sample.reward for sample in samples] == pytest.approx(expected, abs=1e-4)
