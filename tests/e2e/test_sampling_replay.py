"""Top-p and top-k with a real engine: through tools' turns, and rollouts that are cut off and go on."""

import numpy as np
import pytest

from slimerl import Episode
from tests.e2e.harness import GAP, dumped, dumping, grpo, trained

pytestmark = pytest.mark.e2e


async def two_turns(args, sample, sampling_params):
    episode = Episode(sample, sampling_params)
    await episode.generate(max_new_tokens=30)
    episode.observe("ok")
    await episode.generate()
    return sample


@pytest.mark.parametrize(
    ("flags", "widest"),
    [
        ("--rollout-top-p 0.8 --rollout-temperature 0.7 --partial-rollout", 100),
        pytest.param(
            f"--rollout-top-k 20 --custom-generate-function-path {__file__}:two_turns",
            20,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["top-p", "top-k"],
)
def test_the_ratio_is_one_at_a_rate_of_zero(engine, tmp_path, flags, widest):
    job = (
        f"{grpo(engine.model, tmp_path, 2)} {engine.flags} {dumping(tmp_path)} --rollout-max-response-len 80"
    )
    run = trained(tmp_path, f"{job} --lr 0 {flags}", env=engine.env)
    assert len(run.series(GAP)) == 2 and max(run.series(GAP)) < 1e-3
    for sample in dumped(tmp_path, 2)[1]:
        sizes, sampled = np.diff(sample.rollout_top_p_token_offsets), np.flatnonzero(sample.loss_mask)
        assert np.flatnonzero(sizes).tolist() == sampled.tolist() and sizes.max() <= widest
        raised = (
            np.array(sample.rollout_top_p_log_probs)[sampled] - np.array(sample.rollout_log_probs)[sampled]
        )
        assert raised.min() > 0.05
