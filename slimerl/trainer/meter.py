"""Counts the time and the work of the trainer's passes over one rollout."""

from collections import defaultdict

from slimerl.config.architecture import Architecture
from slimerl.plan.hardware import GIB
from slimerl.types.trainer import PassResult

POLICY_STEP = "actor_train"  # slime's name for that phase


class PassMeter:
    """Adds up seconds, FLOPs and tokens by phase, and keeps the peak of memory."""

    def __init__(self, model: Architecture, ranks: int, trains_mtp: bool) -> None:
        self.model = model
        self.ranks = ranks
        self.trains_mtp = trains_mtp
        self.seconds: dict[str, float] = defaultdict(float)
        self.flops: dict[str, int] = defaultdict(int)
        self.tokens: dict[str, int] = defaultdict(int)
        self.peak_memory = 0.0
        self.start_peak_memory = 0.0

    def take(self, phase: str, seconds: float, result: PassResult, backward: bool) -> None:
        """Record a pass. Its counts are taken out of `result`, which leaves only the loss's metrics there."""
        tokens = int(result.sums.pop("tokens", 0))
        attended = int(result.sums.pop("attended", 0))
        loss_tokens = int(result.sums.pop("loss_tokens", 0))
        past_window = int(result.sums.pop("past_window", 0))
        flops = self.model.forward_flops(tokens, attended, loss_tokens, past_window)
        if backward:
            flops *= 3  # a backward pass costs two forward passes
        if self.trains_mtp and phase == POLICY_STEP:
            flops += 3 * self.model.mtp_model.forward_flops(tokens, attended, 0, past_window)
            flops += self.model.mtp_end_flops(tokens, loss_tokens)
        self.seconds[phase] += seconds
        self.tokens[phase] += tokens
        self.flops[phase] += flops
        self.peak_memory = max(self.peak_memory, result.stats.pop("peak_memory", 0))
        self.start_peak_memory += result.stats.pop("start_peak_memory", 0)

    def metrics(self, rollout_tokens: int) -> dict[str, float]:
        """Return the rollout's metrics. `rollout_tokens` counts every sample's tokens, shared or not."""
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
