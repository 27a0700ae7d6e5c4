"""Draws docs/step-time.svg from the last run of benchmarks.speed."""

import matplotlib.pyplot as plt

from benchmarks.speed import kept


def main() -> None:
    step, kernels = kept("steps")["math"], kept("update")["kernels"]
    share = step["train"] / sum(kernels.values())
    parts = {"generation": step["rollout"]}
    for name in sorted(kernels, key=lambda name: -kernels[name]):
        parts[f"training: {name}"] = kernels[name] * share
    parts["weight sync and its check"] = step["update_weights"] + step["probe"]
    parts["handing the GPU over"] = step["sleep"] + step["wake_up"]
    parts["everything else"] = step["step"] - sum(parts.values())

    _, axes = plt.subplots(figsize=(7.5, 3.2), layout="constrained")
    colours = ["#2a78b8"] + ["#e08a2e"] * len(kernels) + ["#888888"] * 3
    axes.bar_label(axes.barh(list(parts), list(parts.values()), color=colours), fmt=" %.2f s")
    axes.set(
        title=f"One colocated math step: {step['step']:.1f} s", xticks=[], xlim=(0, 1.15 * step["rollout"])
    )
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    plt.rcParams["svg.fonttype"] = "none"
    plt.savefig("docs/step-time.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
