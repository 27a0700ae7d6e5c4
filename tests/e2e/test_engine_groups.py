"""--sglang-config with real engines: groups of two sizes, and a frozen model that a plug-in asks."""

import pytest
import yaml

from tests.e2e.harness import assert_in_step, dumped, dumping, grpo, trained
from tests.e2e.judge import JUDGED, assert_judged_by

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def test_the_policys_engines_are_updated_and_the_frozen_one_is_not(tiny_model, tmp_path):
    groups = [
        {"num_gpus": 2, "num_gpus_per_engine": 2},
        {"num_gpus": 1, "overrides": {"max_running_requests": 7}},
    ]
    judge = {"name": "judge", "model_path": str(tiny_model("llama")), "server_groups": [{"num_gpus": 1}]}
    (path := tmp_path / "engines.yaml").write_text(
        yaml.safe_dump({"sglang": [judge, {"name": "actor", "server_groups": groups}]})
    )
    flags = f"--sglang-config {path} {JUDGED} {dumping(tmp_path)}"
    assert_in_step(trained(tmp_path, f"{grpo(tiny_model(), tmp_path, 2)} {flags}"), 2)
    assert "max_running_requests=7" in (tmp_path / "logs/engine-1.log").read_text()
    samples = dumped(tmp_path, 2)[1]
    assert {sample.engine for sample in samples} == {"engine-0", "engine-1"}
    assert_judged_by(tiny_model("llama"), samples, 1e-4)
