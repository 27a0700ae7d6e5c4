"""What the report says of a run's curves."""

import random
import re

import pytest

from slimerl.compat.flags import parse
from slimerl.tracking import findings as rules
from slimerl.tracking.history import History

STEPS = 40


def line(first, last=None, noise=0.0, seed=0):
    rng, last = random.Random(seed), first if last is None else last
    return [first + (last - first) * step / (STEPS - 1) + rng.gauss(0, noise) for step in range(STEPS)]


def said(settings=None, seed=0, **changes):
    """Of a healthy run with these curves in place of its own. `__` stands for a slash."""
    healthy = {
        "rollout/raw_reward": line(0.2, 0.7, 0.04, seed),
        "rollout/truncated_ratio": line(0.05),
        "rollout/zero_std_ratio": line(0.3),
        "train/entropy_loss": line(0.9, 0.5, 0.03, seed),
        "train/grad_norm": line(1, 0.6, 0.1, seed),
        "train/train_rollout_logprob_abs_diff": line(0.01),
        "eval/a": [0.2, 0.5, 0.7],
        "eval/a-truncated_ratio": [0, 0, 0],
    }
    curves = healthy | {name.replace("__", "/"): values for name, values in changes.items()}
    history = History(
        {name: dict(enumerate(x)) for name, x in curves.items()}, [], [], settings or {}, {}, {}
    )
    return [f"{finding.problem} {finding.advice}" for finding in rules.findings(history)]


def test_a_healthy_run_and_an_empty_one_get_no_word():
    assert [finding for seed in range(50) for finding in said(seed=seed)] == []
    assert rules.findings(History({}, [], [], {}, {}, {})) == []
    assert said({"use_tis": True}, train__train_rollout_logprob_abs_diff=line(0.2)) == []


EPISODES = {"rollout__episode__calls": line(10), "rollout__episode__branches": line(1)}


@pytest.mark.parametrize(
    ("curves", "words"),
    [
        ({"rollout__truncated_ratio": line(0.5)}, "50% .* cut off.*--rollout-max-response-len"),
        ({"rollout__zero_std_ratio": line(0.9)}, "90% .* The model solves them"),
        (
            {"rollout__zero_std_ratio": line(1), "rollout__raw_reward": line(0)},
            "mean reward is 0.*--n-samples",
        ),
        ({"rollout__source__code__zero_std_ratio": line(1)}, "groups of code.*Check their reward"),
        (
            {"rollout__source__a__zero_std_ratio": line(1), "rollout__source__a__reward": line(1)},
            "groups of a.*solves",
        ),
        ({"rollout__raw_reward": line(0.4, noise=0.05)}, "within its noise.*Raise --lr"),
        ({"rollout__raw_reward": [0.8] * 30 + [0.1] * 10}, "fell from 0.8 to 0.1.*Lower --lr"),
        ({"eval__a": [0.2, 0.6, 0.3]}, "rose, but eval/a fell from 0.6 to 0.3"),
        ({"train__entropy_loss": line(1, 0)}, "Entropy collapsed"),
        ({"train__entropy_loss": line(1, 5)}, "Entropy rose"),
        ({"train__kl_loss": line(2)}, "KL .* is 2 a token.*--kl-loss-coef"),
        ({"train__pg_clipfrac": line(0.4)}, "40% of the tokens are clipped"),
        ({"train__train_rollout_logprob_abs_diff": line(0.2)}, "by 0.2 a token.*--use-tis"),
        ({"train__grad_norm": [*line(1), 900, float("nan")]}, "In 2 steps"),
        ({"rollout__reward_timeouts": [1, 2]}, "3 rewards were late"),
        (
            {"rollout__episode__failed__timeout": [4], "rollout__generate_failures": [4]},
            "4 .*--episode-timeout",
        ),
        (EPISODES | {"rollout__episode__unparsed_calls": line(5)}, "--sglang-tool-call-parser"),
        (EPISODES | {"rollout__episode__tool_errors": line(5)}, "5 errors in an episode of 10 calls"),
        (
            EPISODES | {"rollout__episode__branches": line(10), "rollout__episode__reused_ratio": [0]},
            "a branch",
        ),
        (
            {"rollout__non_generation_time__mean": [80], "perf__rollout_time": [100]},
            "80 s in its environment",
        ),
    ],
)
def test_each_fault_gets_one_finding_that_names_real_flags(curves, words):
    (finding,) = said(**curves)
    assert re.search(words, finding)
    for name in re.findall(r"--(?!sglang-)([a-z-]+[a-z])", finding):
        assert name.replace("-", "_") in parse(["--hf-checkpoint", "any"]).flat()
