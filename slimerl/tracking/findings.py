"""Reads a run's metrics as an experienced user would: what looks wrong, and which flag to try.

The thresholds are rules of thumb. Each finding quotes its figures, so that a reader can judge it.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, median, stdev

from slimerl.tracking.history import History
from slimerl.types.errors import EpisodeFailed

REWARD, ENTROPY, GAP = "rollout/raw_reward", "train/entropy_loss", "train/train_rollout_logprob_abs_diff"
ENOUGH_POINTS = 8  # for a trend
PATIENCE = 20  # rollouts before a flat reward is worth a word
FAILURE_ADVICE = {
    "crash": "logs/driver.log has the output of each. Catch what the model causes, and return a low reward.",
    "timeout": "Raise --episode-timeout, or lower --max-concurrent-episodes if the agents starve each other.",
    "no_reward": "Return a number, or print it as the last line; or return None and set --rm-type.",
    "no_call": "Check that the agent's client uses the episode's address and key.",
}


@dataclass(frozen=True)
class Finding:
    problem: str
    advice: str


class Curves:
    """A missing metric gives NaN, with which every comparison is false."""

    def __init__(self, history: History) -> None:
        self.metrics, self.settings = history.metrics, history.settings

    def values(self, name: str) -> list[float]:
        return list(filter(math.isfinite, self.metrics.get(name, {}).values()))

    def early(self, name: str) -> float:
        """The mean of its first quarter."""
        values = self.values(name)
        return fmean(values[: len(values) // 4]) if len(values) >= ENOUGH_POINTS else math.nan

    def late(self, name: str) -> float:
        """The mean of its last quarter."""
        values = self.values(name)
        return fmean(values[-max(len(values) // 4, 1) :]) if values else math.nan

    def total(self, name: str) -> float:
        return sum(self.values(name))

    def noise(self, name: str) -> float:
        """Three standard errors of the difference between two quarters, judged from step to step."""
        values = self.values(name)
        if len(values) < ENOUGH_POINTS:
            return math.nan
        return 3 * stdev(b - a for a, b in itertools.pairwise(values)) / math.sqrt(len(values) // 4)

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return list(filter(None, map(re.compile(pattern).fullmatch, self.metrics)))


def findings(history: History) -> list[Finding]:
    curves = Curves(history)
    return [finding for rule in RULES for finding in rule(curves)]


def _failures(curves: Curves) -> Iterator[Finding]:
    for cause in EpisodeFailed.CAUSES:
        if count := curves.total(f"rollout/episode/failed/{cause}"):
            yield Finding(f"{count:.0f} episodes were not trained: {cause}.", FAILURE_ADVICE[cause])
    if (count := curves.total("rollout/generate_failures")) and not curves.matching("rollout/episode/.*"):
        yield Finding(f"The generate function failed {count:.0f} times.", "logs/driver.log has the first.")
    if count := curves.total("rollout/reward_failures"):
        yield Finding(f"{count:.0f} rewards failed, and were not trained.", "logs/driver.log has the first.")
    if count := curves.total("rollout/reward_timeouts"):
        yield Finding(f"{count:.0f} rewards were late, and were not trained.", "Raise --reward-timeout.")


def _truncation(curves: Curves) -> Iterator[Finding]:
    if (share := curves.late("rollout/truncated_ratio")) > 0.2:
        yield Finding(
            f"{share:.0%} of recent samples were cut off at a length limit.",
            "Raise --rollout-max-response-len, or teach the model to end sooner with --overlong-buffer-len.",
        )


def _signal(curves: Curves) -> Iterator[Finding]:
    if (share := curves.late("rollout/zero_std_ratio")) > 0.6:
        problem = f"In {share:.0%} of recent groups all rewards are equal, so those teach nothing."
        if curves.late(REWARD) > 0.5:
            yield Finding(
                f"{problem} The model solves them.", "Stop here, or give --prompt-data harder prompts."
            )
        else:
            yield Finding(
                f"{problem} The mean reward is {curves.late(REWARD):.3g}.",
                "Check below that right answers get their reward. Then raise --n-samples-per-prompt, add "
                "easier prompts, or set --dynamic-sampling-filter-path "
                "slimerl.rollout.filters.check_reward_nonzero_std.",
            )
        return
    for match in curves.matching("rollout/source/(.+)/zero_std_ratio"):
        if (share := curves.late(match[0])) > 0.9:
            solved = curves.late(f"rollout/source/{match[1]}/reward") > 0.5
            advice = "The model solves them, so" if solved else "Check their reward, or"
            yield Finding(
                f"In {share:.0%} of the recent groups of {match[1]} all rewards are equal.",
                f"{advice} give them a smaller share, as with a weight in --data-config.",
            )


def _reward(curves: Curves) -> Iterator[Finding]:
    values, early, late = curves.values(REWARD), curves.early(REWARD), curves.late(REWARD)
    if len(values) < ENOUGH_POINTS or not curves.values("train/grad_norm"):
        return
    width, noise = len(values) // 4, curves.noise(REWARD)
    best = max(fmean(values[start : start + width]) for start in range(0, len(values) - width + 1, width))
    if best - late > max(noise, 0.1 * abs(best)):
        yield Finding(
            f"The reward fell from {best:.3g} to {late:.3g}.",
            "Lower --lr, or hold the model near its start with --use-kl-loss and --kl-loss-coef.",
        )
    elif (
        len(values) >= PATIENCE and late - early <= noise and not curves.late("rollout/zero_std_ratio") > 0.6
    ):
        yield Finding(
            f"In {len(values)} rollouts the reward went from {early:.3g} to {late:.3g}, within its noise.",
            "Raise --lr, or lessen the noise with a larger --rollout-batch-size.",
        )
    for match in curves.matching("(eval/.+)-truncated_ratio") if late - early > noise else ():
        scores = curves.values(match[1])
        if len(scores) > 2 and max(scores) - scores[-1] > max(0.05, 0.1 * abs(max(scores))):
            yield Finding(
                f"The training reward rose, but {match[1]} fell from {max(scores):.3g} to {scores[-1]:.3g}.",
                "Read the samples for a way to cheat the reward. Add prompts, or lower --num-rollout.",
            )


def _policy(curves: Curves) -> Iterator[Finding]:
    early, late = curves.early(ENTROPY), curves.late(ENTROPY)
    if late < 0.25 * early and not curves.late(REWARD) > 0.9:
        yield Finding(
            f"Entropy collapsed from {early:.3g} to {late:.3g}, so the model has stopped exploring.",
            "Lower --lr, raise --eps-clip-high, or set a small --entropy-coef.",
        )
    if late > max(2 * early, early + 0.5):
        yield Finding(
            f"Entropy rose from {early:.3g} to {late:.3g}: the replies are turning into noise.",
            "Lower --lr and --entropy-coef.",
        )
    for name in ("train/kl_loss", "rollout/kl"):
        if (distance := curves.late(name)) > 0.5:
            yield Finding(
                f"The KL to the reference model is {distance:.3g} a token.",
                f"Raise {'--kl-loss-coef' if name == 'train/kl_loss' else '--kl-coef'}, or lower --lr.",
            )
    if (share := curves.late("train/pg_clipfrac")) > 0.2:
        yield Finding(
            f"{share:.0%} of the tokens are clipped, so later steps of a rollout are far off-policy.",
            "Lower --lr or --num-steps-per-rollout.",
        )
    corrected = curves.settings.get("use_tis") or curves.settings.get("use_rollout_logprobs")
    if (gap := curves.late(GAP)) > 0.05 and not corrected:
        yield Finding(
            f"The engines' log-probs differ from the trainer's by {gap:.3g} a token.",
            "Correct for it with --use-tis, or lower --max-weight-staleness.",
        )
    norms = curves.metrics.get("train/grad_norm", {}).values()
    usual = median(filter(None, curves.values("train/grad_norm"))) if curves.total("train/grad_norm") else 0
    if spikes := sum(not norm <= 50 * usual for norm in norms):
        yield Finding(
            f"In {spikes} steps the gradient's norm was not finite, or over 50 times its median.",
            "Lower --lr or --clip-grad.",
        )


def _episodes(curves: Curves) -> Iterator[Finding]:
    calls, branches = curves.late("rollout/episode/calls"), curves.late("rollout/episode/branches")
    if (count := curves.late("rollout/episode/unparsed_calls")) > 0.2 * calls:
        yield Finding(
            f"Of {calls:.3g} replies an episode, {count:.3g} hold a tool call that the parser cannot read.",
            "Check that --sglang-tool-call-parser matches the chat template.",
        )
    if (count := curves.late("rollout/episode/tool_errors")) > 0.3 * calls:
        yield Finding(
            f"Tools return {count:.3g} errors in an episode of {calls:.3g} calls.",
            "Read the samples: a tool may be down, or its description unclear.",
        )
    if (
        calls >= 3
        and branches > 0.8 * calls
        and (reused := curves.late("rollout/episode/reused_ratio")) < 0.3
    ):
        yield Finding(
            f"Nearly every call starts a branch, and only {reused:.0%} of the prompts' tokens are reused.",
            "Keep what changes, such as the time, out of the system prompt, or fix that in --chat-template.",
        )
    seconds, whole = curves.late("rollout/non_generation_time/mean"), curves.late("perf/rollout_time")
    if seconds > max(0.6 * whole, 10):
        yield Finding(
            f"An episode spends {seconds:.3g} s in its environment, in rollouts of {whole:.3g} s.",
            "Keep the engines busy with a larger --rollout-batch-size, or with slimerl train-async.",
        )


RULES: tuple[Callable[[Curves], Iterator[Finding]], ...] = (
    _failures,
    _truncation,
    _signal,
    _reward,
    _policy,
    _episodes,
)
