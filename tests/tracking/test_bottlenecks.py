"""What the report and the console say of a run's speed."""

import logging
import re

import pytest

from slimerl.compat.flags import parse
from slimerl.config.options import TrackingOptions
from slimerl.tracking.bottlenecks import bottlenecks
from slimerl.tracking.history import History
from slimerl.tracking.report import write_report
from slimerl.tracking.run_logger import RunLogger
from slimerl.tracking.tracker import Tracker
from tests.tracking.page import Page

CONFIG = parse(["--hf-checkpoint", "any"])
DEFAULTS = CONFIG.flat() | {"device": "cuda"}
STEPS = 11
PARTS = {"generation": 30, "tail": 6, "environment": 0, "reward": 1, "other": 0.2}
PHASES = {"train": 15, "update_weights": 1, "sleep": 0.5, "wake_up": 0.5}


def step_of(metrics=None, **seconds):
    """Return the metrics of a healthy step, with these seconds in place of its own."""
    seconds = PARTS | PHASES | seconds
    parts = {part: seconds.pop(part) for part in PARTS}
    rollout = sum(parts.values())
    step = sum(seconds.values()) + (0 if "train_wait" in seconds else rollout)
    record = {"perf/step_time": step, "perf/rollout_time": rollout}
    record |= {f"perf/rollout_{part}_time": value for part, value in parts.items()}
    record |= {f"perf/{phase}_time": value for phase, value in seconds.items()}
    return record | {"engine/running/max": 256, "engine/cache_usage/max": 0.5} | (metrics or {})


def said(steps, **settings):
    metrics = {}
    for step, record in enumerate(steps):
        for name, value in record.items():
            metrics.setdefault(name, {})[step] = value
    found = bottlenecks(History(metrics, [], [], DEFAULTS | settings, {}, {}))
    return found and [f"{finding.problem} {finding.advice}" for finding in found]


HEALTHY = [step_of()] * STEPS
AGENT = {"rollout/episode/calls": 5}


@pytest.mark.parametrize(
    "steps",
    [
        HEALTHY,
        [step_of(train=900), *HEALTHY],  # the first step compiles
        [*HEALTHY, step_of(save_model=300)],  # the last one saves
        [step_of(generation=0.1, tail=0.3, reward=0.2, train=0.1, update_weights=0.4, sleep=0, wake_up=0)]
        * 5,
        [step_of(tail=30, train=60, train_wait=1)] * 5,  # training hides the tail, and the engines are busy
        [step_of({"engine/limited_by/concurrency": 0.9, "engine/cache_usage/max": 0.95})] * 5,
        [step_of({"engine/retractions": 3})] * 5,
        [{"perf/step_time": 10, "perf/train_time": 9.9, "perf/rollout_time": 0.1}] * 5,  # supervised
        [step_of({"perf/rollout_tail_time": float("nan")})] * 5,
    ],
)
def test_a_run_that_is_fine_gets_no_word(steps):
    assert said(steps) == []


def test_a_short_run_is_not_judged():
    assert said([]) is said([step_of(tail=900)] * 2) is None


@pytest.mark.parametrize(
    ("step", "settings", "words", "not_said"),
    [
        (step_of(tail=40), {}, "idle engines for 40.0 s of a rollout's 71.2 s.*--partial", "--speculate"),
        (step_of(AGENT, tail=40), {"speculate": "off"}, "train-async.*--speculate auto", "--partial"),
        (step_of(tail=40, train_wait=30), {}, "trainer waits.* Raise --max-weight-staleness", "train-async"),
        (step_of(tail=40), {"colocate": True}, "train-async without --colocate", "--speculate"),
        (step_of(reward=20), {"colocate": True}, "train-async without --colocate", "--rm-url"),
        (step_of(tail=40), {"rollout_function_path": "a.b"}, "train-async", "--partial"),
        (step_of(train=90), {"rollout_external_engine_addrs": ["a"]}, "more ranks", "--rollout-num-gpus"),
        (step_of(environment=50), {}, "environment takes 50.0 s.*--rollout-batch-size", "--episode-timeout"),
        (step_of(reward=20), {}, "Rewards .* 20.0 s.*--reward-workers", "--reward-timeout"),
        (step_of({"rollout/reward_timeouts": 1}, reward=20), {}, "Lower --reward-timeout", "--rm-url"),
        (step_of(reward=20), {"rm_type": "judge"}, "--judge-url", "--reward-workers"),
        (step_of(other=30), {}, "driver is busy.*asyncio.to_thread", "--"),
        (step_of({"engine/limited_by/cache": 0.6}), {}, "cache is too small.* 60%.*fp8_e4m3", "evicted"),
        (step_of({"engine/retractions": 80}), {"sglang_kv_cache_dtype": "fp8_e4m3"}, "80 .* evicted", "fp8"),
        (step_of({"engine/retractions": 80}), {"device": "cpu"}, "--sglang-max-total-tokens", "fp8"),
        (
            step_of({"engine/limited_by/concurrency": 0.6}),
            {},
            "Raise --sglang-server-concurrency",
            "episodes",
        ),
        (
            step_of({"engine/limited_by/concurrency": 0.6, "engine/limited_by/running_requests": 0.9}),
            {},
            "Raise --sglang-max-running-requests",
            "concurrency",
        ),
        (step_of(train=90), {"recompute_granularity": "full"}, "Training takes 70%.*Drop --recomp", "async"),
        (step_of(train=90, train_wait=0), {"fp8_format": "e4m3"}, "Move GPUs from --rollout-num", "fp8"),
        (step_of(update_weights=15), {"update_weight_transport": "disk"}, "-transport nccl", "buckets"),
        (step_of(update_weights=15), {"colocate": False}, "--update-weight-mode delta", "-transport"),
        (step_of(update_weights=15), {"colocate": True}, "fewer buckets", "delta"),
        (step_of(update_weights=15), {"update_weight_mode": "delta"}, "fewer buckets", "delta"),
        (step_of(sleep=8, wake_up=8), {"offload_train": True}, "16.0 s a step.*--no-offload-train", "Weight"),
        (step_of(eval=20), {}, "Evaluations take.*--eval-interval", "--n-samples"),
        (step_of(save_model=10), {"save": "x"}, "Saving takes.*--async-save", "Weight"),
        (step_of(save_model=10), {"save": "x", "async_save": True}, "Raise --save-interval", "--async-save"),
    ],
)
def test_each_bottleneck_is_named_with_the_flags_that_fit_the_run(step, settings, words, not_said):
    (finding,) = said([step] * STEPS, **settings)
    assert re.search(words, finding)
    assert not_said not in finding
    for name in re.findall(r"--(?!sglang-)(?:no-)?([a-z0-9-]+[a-z])", finding):
        assert name.replace("-", "_") in DEFAULTS


def test_the_worst_comes_first():
    found = said([step_of(tail=50, eval=70)] * STEPS)
    assert [finding.split()[0] for finding in found] == ["Evaluations", "The"]


def test_the_console_names_the_bottleneck_once_and_the_report_shows_it_with_the_load(tmp_path, caplog):
    caplog.set_level(logging.INFO, "slimerl")
    tracker = Tracker(TrackingOptions(), tmp_path, "id", DEFAULTS)
    logger = RunLogger(CONFIG, tracker, tokenizer=None, rollouts=20)
    logger.watch.lap = dict  # so that the steps keep the times that they are given
    for step in range(20):
        logger.finish_rollout(step, step_of(tail=40))
    curves = {"seconds": [0.25, 0.5], "running": [8, 1], "waiting": [0, 0], "cache_usage": [0.5, 0.1]}
    tracker.keep_load(19, curves)
    assert caplog.text.count("bottleneck: The last few samples") == 1
    text = Page(write_report(tmp_path)).text
    for words in ("The last few samples", "Tail 13.3 min 40 s 56.2%", "Cache use", "Requests in rollout 19"):
        assert words in text


def test_a_rollout_functions_own_waits_are_not_blamed_on_the_driver():
    assert said([step_of(other=30)] * STEPS, rollout_function_path="a.b") == []
