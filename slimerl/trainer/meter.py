"""Counts the time and the work of the trainer's passes over one rollout."""

from collections import defaultdict

from slimerl.config.architecture import Architecture
from slimerl.plan.hardware import GIB
from slimerl.types.trainer import PassResult

COUNTS = ("tokens", "attended", "loss_tokens")
POLICY_STEP = "actor_train"  # slime's name for that phase


class PassMeter:
    def __init__(self, model: Architecture, ranks: int) -> None:
        self.model, self.ranks = model, ranks
        self.seconds: dict[str, float] = defaultdict(float)
        self.flops: dict[str, int] = defaultdict(int)
        self.tokens: dict[str, int] = defaultdict(int)
        self.peak_memory = self.start_peak_memory = 0.0

    def take(self, phase: str, seconds: float, result: PassResult, backward: bool) -> None:
        """Takes the counts out of `result`, which leaves only the loss's metrics there."""
        tokens, attended, loss_tokens = (int(result.sums.pop(name, 0)) for name in COUNTS)
        self.seconds[phase] += seconds
        self.tokens[phase] += tokens
        self.flops[phase] += self.model.forward_flops(tokens, attended, loss_tokens) * (3 if backward else 1)
        self.peak_memory = max(self.peak_memory, result.stats.pop("peak_memory", 0))
        self.start_peak_memory += result.stats.pop("start_peak_memory", 0)

    def metrics(self, rollout_tokens: int) -> dict[str, float]:
        metrics = {}
        for phase, seconds in self.seconds.items():
            metrics[f"perf/{phase}_time"] = seconds
            metrics[f"perf/{phase}_tflops"] = self.flops[phase] / seconds / self.ranks / 1e12
        if POLICY_STEP in self.seconds:
            metrics["perf/actor_train_tok_per_s"] = rollout_tokens / self.seconds[POLICY_STEP]
            metrics["perf/tokens_saved_ratio"] = 1 - self.tokens[POLICY_STEP] / rollout_tokens
        if self.peak_memory:
            metrics["memory/gpu_peak_gib"] = self.peak_memory / GIB
        if self.start_peak_memory:
            metrics["memory/gpu_start_peak_gib"] = self.start_peak_memory / GIB
        return metrics
