"""The policy update on one GPU, beside its peers: `python -m benchmarks.training [CONTENDER...]`.

The baseline `te` needs slimerl[te]. Each contender runs alone, at the micro-batch size that suits it best.
"""

import sys
import time
from collections import Counter
from typing import Any

import torch

from benchmarks import contenders, workloads
from benchmarks.workloads import MODEL, in_own_process
from slimerl.config.hub import read_architecture

CONTENDERS = {
    "ours": contenders.Slimerl,
    "te": contenders.MegatronWithTransformerEngine,
    "transformers": contenders.Transformers,
}
SIZES = (8192, 12288, 16384)
KERNELS = {
    "matrix products": ("nvjet", "gemm", "cutlass"),
    "attention": ("triton_tem", "flex"),
    "optimizer": ("multi_tensor", "norm"),
    "fused elementwise": ("triton",),
}

type Results = dict[str, Any]


def timed(update: Any, samples: list[Any], tokens: int, **options: Any) -> Results:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = update(samples, tokens, **options)
    torch.cuda.synchronize()
    return {
        "seconds": time.perf_counter() - start,
        "peak": torch.cuda.max_memory_allocated() / 2**30,
    } | result


def measure(name: str) -> Results:
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    if name == "long":
        update = contenders.Slimerl(MODEL, "--recompute-granularity", "full")
        return timed(update, workloads.samples("flat", 1, lengths=(1, 32767))[:2], 32768)
    update = CONTENDERS[name](MODEL)
    for seed, workload in enumerate(("math", "agent")):
        update(workloads.samples(workload, 2, seed + 1), SIZES[0])
    compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]

    trials = {}
    for size in SIZES:
        try:
            update(workloads.samples("flat", 2, 3), size)
            trials[size] = timed(update, workloads.samples("flat", 6, 4), size)
        except torch.OutOfMemoryError:
            break
    torch.cuda.empty_cache()
    best = min(trials, key=lambda size: trials[size]["seconds"])
    results: Results = {"size": best, "peak at 8192": trials[8192]["peak"], "trials": trials}
    for workload in workloads.LENGTHS:
        samples = workloads.samples(workload)
        if name == "te":  # its attention plans depend on the lengths
            update([*samples[:20], max(samples, key=lambda sample: len(sample.tokens))], best)
        results[workload] = timed(update, samples, best)
    if name == "ours":
        for workload in ("math", "agent"):
            results[f"{workload} unshared"] = timed(update, workloads.samples(workload), best, share=False)
        results["compilations"] = torch._dynamo.utils.counters["stats"]["unique_graphs"] - compiled
        workloads.keep("kernels", kernel_seconds(update, best))
    return results


def kernel_seconds(update: Any, tokens: int) -> dict[str, float]:
    """Where the GPU's time goes, on a quarter of `math`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        update(workloads.samples("math", 8), tokens)
    print(
        trace.key_averages().table(sort_by="self_device_time_total", row_limit=25, max_name_column_width=70),
        file=sys.stderr,
    )
    totals: Counter[str] = Counter()
    for event in trace.key_averages():
        kind = next(
            (kind for kind, words in KERNELS.items() if any(w in event.key.lower() for w in words)), "other"
        )
        totals[kind] += event.self_device_time_total / 1e6
    return dict(totals)


def report(results: dict[str, Results]) -> None:
    flat = workloads.samples("flat")
    flops = 3 * len(flat) * read_architecture(MODEL).forward_flops(1023, 1023 * 512, 1023)
    print(f"\n{torch.cuda.get_device_name()}\n")
    print("| | micro-batch | math | agent | flat | peak at 8,192 |\n|---|---|---|---|---|---|")
    for name in (name for name in CONTENDERS if name in results):
        each = results[name]
        seconds = " | ".join(f"{each[workload]['seconds']:.2f} s" for workload in workloads.LENGTHS)
        speed = f"{flops / each['flat']['seconds'] / 1e12:.0f} TFLOP/s"
        print(f"| {name} | {each['size']} | {seconds}, {speed} | {each['peak at 8192']:.1f} GiB |")
    rows, ours, peer = [], results.get("ours"), results.get("te")
    if ours and peer:
        for workload, target in (("math", 1.35), ("agent", 4.5)):
            base, unshared, shared = (
                r["seconds"] for r in (peer[workload], ours[f"{workload} unshared"], ours[workload])
            )
            parts = f"kernels {base / unshared:.2f}, sharing {unshared / shared:.2f}"
            rows.append(
                (
                    f"update on {workload}, against te",
                    f"{target} times",
                    f"{base / shared:.2f} times ({parts})",
                )
            )
        rows.append(
            (
                "peak memory at 8,192 tokens",
                "20% under te",
                f"{1 - ours['peak at 8192'] / peer['peak at 8192']:.0%} under",
            )
        )
    if ours:
        rows.append(
            (
                "flat, with the optimizer step",
                "480 TFLOP/s",
                f"{flops / ours['flat']['seconds'] / 1e12:.0f} TFLOP/s",
            )
        )
        rows.append(("compilations after two steps", "0", str(ours["compilations"])))
        errors = ", ".join(f"{w} {ours[w]['estimate'] / ours[w]['peak'] - 1:+.1%}" for w in workloads.LENGTHS)
        rows.append(("memory estimate against the peak", "within 15%", errors))
    if long := results.get("long"):
        rows.append(
            (
                "32,768-token samples with recompute",
                "train",
                f"{long['peak']:.1f} GiB (estimate {long['estimate']:.1f})",
            )
        )
    print(
        "\n| measure | target | measured |\n|---|---|---|",
        *("| " + " | ".join(row) + " |" for row in rows),
        sep="\n",
    )


if __name__ == "__main__":
    print(in_own_process(workloads.write_model, MODEL))
    measured = {}
    for contender in sys.argv[1:] or [*CONTENDERS, "long"]:
        measured[contender] = in_own_process(measure, contender)
        print(contender, measured[contender], flush=True)
    report(measured)
