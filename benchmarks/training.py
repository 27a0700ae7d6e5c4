"""The policy update on one GPU, ours and its peer's. Each function runs in a process of its own."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import MegatronWithTransformerEngine, Slimerl
from benchmarks.workloads import samples
from slimerl import Sample

WORKLOADS = ("math", "agent", "long", "flat")
PEER_SIZES = (8192, 16384, 24576)  # of a micro-batch; the peer gets the one that suits it best
FEW_GROUPS = 8
KERNELS = {
    "attention": ("triton_tem", "flex", "sdpa", "fmha", "cudnn"),
    "matrix products": ("nvjet", "gemm", "cutlass"),
    "optimizer": ("multi_tensor",),
}

type Results = dict[str, Any]


def timed(update: Any, batch: list[Sample], **options: Any) -> Results:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = update(batch, **options)
    torch.cuda.synchronize()
    return {
        "seconds": time.perf_counter() - start,
        "peak": torch.cuda.max_memory_allocated() / 2**30,
    } | result


def ours(model: Path) -> Results:
    """After a small batch of each workload."""
    update = Slimerl(model)
    for workload in WORKLOADS:
        update(samples(workload, 4, seed=1))
    compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    results = {workload: timed(update, samples(workload)) for workload in WORKLOADS}
    results["compilations"] = torch._dynamo.utils.counters["stats"]["unique_graphs"] - compiled
    results["peak at 8192"] = timed(update, samples("flat", 2), tokens=8192)["peak"]
    return results | {"kernels": _kernel_seconds(update, samples("math", FEW_GROUPS))}


def peer(model: Path) -> Results:
    update, trials = MegatronWithTransformerEngine(model), {}
    for size in PEER_SIZES:
        try:
            update(samples("flat", 3, seed=1), size)
            trials[size] = timed(update, samples("flat", 6, seed=1), tokens=size)
        except torch.OutOfMemoryError:
            break
    torch.cuda.empty_cache()
    best = min(trials, key=lambda size: trials[size]["seconds"])
    results = {"size": best, "peak at 8192": trials[8192]["peak"]}
    for workload in WORKLOADS:
        batch = samples(workload)
        update([*batch[:12], max(batch, key=lambda sample: len(sample.tokens))], best)  # for cuDNN's plans
        results[workload] = timed(update, batch, tokens=best)
    return results


def in_fp8(model: Path) -> Results:
    """One model, first in bf16. Switching it over is all that --fp8-format does."""
    update, results = Slimerl(model), {}
    from slimerl_megatron.layers.linear import use_fp8

    for kind in ("bf16", "fp8"):
        update(samples("flat", 4, seed=1))
        results[kind] = timed(update, samples("flat"))
        use_fp8(update.rank.models["policy"].network, "hybrid")
    return results | {"kernels": _kernel_seconds(update, samples("flat", 4))}


def with_sharing(model: Path) -> Results:
    update, results = Slimerl(model), {}
    for kind, share in (("shared", True), ("unshared", False)):
        update(samples("agent", 2, seed=1), share=share)
        results[kind] = timed(update, samples("agent", FEW_GROUPS), share=share)
    return results


def _kernel_seconds(update: Any, batch: list[Sample]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        update(batch)
    events = trace.key_averages()
    print(events.table(sort_by="self_device_time_total", row_limit=25, max_name_column_width=70), flush=True)
    totals: Counter[str] = Counter()
    for event in events:
        kinds = (kind for kind, words in KERNELS.items() if any(w in event.key.lower() for w in words))
        totals[next(kinds, "elementwise and other")] += event.self_device_time_total / 1e6
    return dict(totals)
