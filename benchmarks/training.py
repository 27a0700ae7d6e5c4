"""Times the policy update on one GPU, ours and its peer's. Each part runs in a process of its own."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import MegatronWithTransformerEngine, Slimerl
from benchmarks.workloads import GroupLengths, samples, samples_of
from slimerl import Sample
from slimerl.plan.hardware import GIB

WORKLOADS = ("math", "agent", "long", "flat")
PEER_SIZES = (8192, 16384, 24576)  # of a micro-batch; the peer gets the one that suits it best
EXPERT_WORKLOADS = ("math", "flat")
FEW_GROUPS = 8
LONG_SAMPLES = GroupLengths(prompt=256, responses=[29_744] * 2)  # of 30,000 tokens each
KERNELS = {  # words in a kernel's name that tell its kind
    "attention": ("triton_tem", "flex", "sdpa", "fmha", "cudnn"),
    "matrix products": ("nvjet", "gemm", "cutlass", "_weight_gradients"),
    "delta rule": ("_within_chunks", "_walk", "_pair_gradients", "_key_gradients"),
    "optimizer": ("multi_tensor",),
}

type Results = dict[str, Any]


def timed(update: Any, batch: list[Sample], **options: Any) -> Results:
    """Run one update, and return its seconds, its peak memory and what it reports itself."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = update(batch, **options)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak": torch.cuda.max_memory_allocated() / GIB} | result


def ours(model: Path) -> Results:
    """Time our update on each workload, after a small batch of each."""
    update = Slimerl(model)
    for workload in WORKLOADS:
        update(samples(workload, groups=4, seed=1))
    graphs_before = compiled_graphs()
    results: Results = {workload: timed(update, samples(workload)) for workload in WORKLOADS}
    results["compilations"] = compiled_graphs() - graphs_before
    results["peak at 8192"] = timed(update, samples("flat", groups=2), tokens=8192)["peak"]
    results["kernels"] = _kernel_seconds(update, samples("math", groups=FEW_GROUPS))
    return results


def peer(model: Path, workloads: tuple[str, ...] = WORKLOADS) -> Results:
    """Time the peer's update on each workload, with the size of micro-batch at which it is fastest."""
    update = MegatronWithTransformerEngine(model)
    trials = {}
    for size in PEER_SIZES:
        try:
            update(samples("flat", groups=3, seed=1), tokens=size)
            trials[size] = timed(update, samples("flat", groups=6, seed=1), tokens=size)
        except torch.OutOfMemoryError:
            break
    torch.cuda.empty_cache()
    best = min(trials, key=lambda size: trials[size]["seconds"])
    results = {"size": best, "peak at 8192": trials[8192]["peak"]}
    for workload in workloads:
        batch = samples(workload)
        longest = max(batch, key=lambda sample: len(sample.tokens))
        update([*batch[:12], longest], tokens=best)  # so that cuDNN builds its plans
        results[workload] = timed(update, batch, tokens=best)
    return results


def in_fp8(model: Path) -> Results:
    """Time one model in bf16, and then in FP8. Switching it over is all that --fp8-format does."""
    update = Slimerl(model)
    # Megatron may be imported only now that Slimerl has hidden Transformer Engine from it.
    from slimerl_megatron.layers.linear import use_fp8

    def warm_up_and_time() -> Results:
        update(samples("flat", groups=4, seed=1))
        return timed(update, samples("flat"))

    results = {"bf16": warm_up_and_time()}
    use_fp8(update.rank.models["policy"].network, "hybrid")
    results["fp8"] = warm_up_and_time()
    results["kernels"] = _kernel_seconds(update, samples("flat", groups=4))
    return results


def with_sharing(model: Path) -> Results:
    """Time our update on `agent` with prefix sharing and without."""
    update = Slimerl(model)
    results = {}
    for kind, share in (("shared", True), ("unshared", False)):
        update(samples("agent", groups=2, seed=1), share=share)
        results[kind] = timed(update, samples("agent", groups=FEW_GROUPS), share=share)
    return results


def delta_net(model: Path) -> Results:
    """Time our update of a model with delta nets, on `math` and on two samples of 30,000 tokens."""
    update = Slimerl(model)
    update(samples("math", groups=6, seed=1))
    return {"math": timed(update, samples("math")), "30,000": timed(update, samples_of([LONG_SAMPLES]))}


def experts(model: Path) -> Results:
    """Time our update of a model with experts. `experts_of_peer` is its counterpart."""
    update = Slimerl(model)
    for workload in EXPERT_WORKLOADS:
        update(samples(workload, groups=6, seed=1))
    return {workload: timed(update, samples(workload)) for workload in EXPERT_WORKLOADS}


def experts_of_peer(model: Path) -> Results:
    """Time the peer's update of a model with experts, with Transformer Engine's grouped ones."""
    return peer(model, EXPERT_WORKLOADS)


def compiled_graphs() -> int:
    """Count the graphs that torch has compiled in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _kernel_seconds(update: Slimerl, batch: list[Sample]) -> dict[str, float]:
    """Profile one update, print its slowest kernels, and return the seconds of each kind of kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        update(batch)
    events = trace.key_averages()
    print(events.table(sort_by="self_device_time_total", row_limit=25, max_name_column_width=70), flush=True)
    totals: dict[str, float] = defaultdict(float)
    for event in events:
        totals[_kind_of_kernel(event.key)] += event.self_device_time_total / 1e6
    return dict(totals)


def _kind_of_kernel(name: str) -> str:
    for kind, words in KERNELS.items():
        if any(word in name.lower() for word in words):
            return kind
    return "elementwise and other"
