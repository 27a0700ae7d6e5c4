"""The estimate of a step: its inputs, and what each kind of splitting costs in it."""

import math
import random
import statistics
from dataclasses import replace

import pytest

from benchmarks import estimates
from slimerl.plan.cards import CARDS, find_card
from slimerl.plan.cost.step import estimate_step
from slimerl.plan.hardware import Hardware
from slimerl.plan.lengths import SPREAD, Lengths

NODES = "--gpu h100 --actor-num-gpus-per-node 8 --rollout-max-response-len 8192 --actor-num-nodes"
EXPERTS = f"{NODES} 2 --rollout-num-gpus-per-engine 8 --max-tokens-per-gpu 8192"


def estimate(model, flags, asynchronous=False, **node):
    search = estimates.search_for(model, flags, asynchronous=asynchronous)
    nodes = tuple(replace(each, **node) for each in search.hardware.nodes)
    search = replace(search, hardware=Hardware(nodes, shared=True))
    return estimate_step(search.config, search.plan(search.config), search.machine, asynchronous)


@pytest.mark.parametrize(("card", "job", "measured"), estimates.RECORDED)
def test_the_estimate_is_near_each_recorded_step(card, job, measured):
    assert estimates.estimate(job, card).step == pytest.approx(measured.step, rel=estimates.TOLERANCE)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((card.name, key) for key, card in CARDS.items()),
        ("NVIDIA H200", "h200"),
        ("NVIDIA A100-PCIE-40GB", "a100-40"),
        ("NVIDIA GeForce RTX 4090", "4090"),
        ("NVIDIA L40", None),
        ("", None),
    ],
)
def test_a_card_is_found_by_the_drivers_name(name, key):
    assert find_card(name) == CARDS.get(key)


def test_lengths_agree_with_drawn_ones():
    rng = random.Random(0)
    drawn = [min(rng.lognormvariate(math.log(3000), SPREAD), 8192) for _ in range(20_000)]
    mean = statistics.fmean(drawn)
    lengths = Lengths(longest_prompt=2, longest_response=8192, mean_prompt=1, mean_response=round(mean))
    assert lengths.share_longer_than(5000) == pytest.approx(
        sum(n > 5000 for n in drawn) / len(drawn), rel=0.05
    )
    assert lengths.mean_keys == pytest.approx(sum(n * n / 2 for n in drawn) / sum(drawn), rel=0.02)
    assert lengths.longest_of(256) == 8192


@pytest.mark.parametrize(
    ("slower", "part"),
    [
        ("--recompute-granularity full", "training"),
        ("--optimizer-cpu-offload", "training"),
        ("--disable-prefix-sharing", "training"),
        ("--use-kl-loss --kl-loss-coef 0.1", "training"),
        ("--num-steps-per-rollout 4", "training"),
        ("--network-gbps 100", "training"),
        ("--mean-response-len 6000", "generation"),
        ("--sglang-max-running-requests 8", "generation"),
        ("--sglang-mem-fraction-static 0.25", "generation"),
        ("--disable-decode-kernels", "generation"),
        ("--offload-train", "sync"),
    ],
)
def test_what_costs_time_is_charged(slower, part):
    job = f"{NODES} 2 --tensor-model-parallel-size 2 --max-tokens-per-gpu 16384"
    assert getattr(estimate("qwen3-8B", f"{job} {slower}"), part) > getattr(estimate("qwen3-8B", job), part)


def test_the_prediction_layer_is_charged_to_the_last_stage():
    def ratio(flags):
        job = f"{NODES} 1 --tensor-model-parallel-size 2 --max-tokens-per-gpu 16384 {flags}"
        return (
            estimate("mimo-7B", f"{job} --enable-mtp-training").training / estimate("mimo-7B", job).training
        )

    stages = "--pipeline-model-parallel-size 2"
    assert 1 + 1 / 36 < ratio("") < 1 + 4 / 36  # of 36 layers; the output layer has the FLOPs of about three
    assert ratio(stages) > ratio("")
    assert ratio(f"{stages} --decoder-last-pipeline-num-layers 12") == 1


def test_experts_on_other_nodes_cost_less_with_deepep():
    inside = estimate("qwen3-30B-A3B", f"{EXPERTS} --expert-model-parallel-size 8", has_deep_ep=False)
    across = estimate("qwen3-30B-A3B", f"{EXPERTS} --expert-model-parallel-size 16", has_deep_ep=False)
    deep_ep = estimate("qwen3-30B-A3B", f"{EXPERTS} --expert-model-parallel-size 16", has_deep_ep=True)
    assert across.training > 1.3 * inside.training
    assert across.training > 1.2 * deep_ep.training


def test_engines_with_ep_get_their_weights_sooner():
    job = f"{EXPERTS} --expert-model-parallel-size 8 --no-offload-train"
    assert (
        estimate("qwen3-30B-A3B", f"{job} --sglang-ep-size 8").sync < estimate("qwen3-30B-A3B", job).sync / 2
    )


def test_the_loops_overlap_their_phases():
    job = f"{NODES} 1 --rollout-num-gpus 8 --tensor-model-parallel-size 2"
    in_turn = estimate("qwen3-8B", f"{job} --disable-head-start")
    head_start = estimate("qwen3-8B", job)
    overlapped = estimate("qwen3-8B", job, asynchronous=True)
    assert in_turn.step == in_turn.generation + in_turn.training + in_turn.sync
    assert overlapped.step < head_start.step < in_turn.step
