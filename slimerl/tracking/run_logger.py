"""Turns what a run does into metrics, events and console lines."""

from collections import Counter
from typing import Any

from slimerl.config.options import Config
from slimerl.tracking.console import step_line
from slimerl.tracking.stopwatch import Stopwatch
from slimerl.tracking.summaries import Summary, rollout_metrics
from slimerl.tracking.tracker import Tracker
from slimerl.types.batch import Metrics
from slimerl.types.errors import log

ZERO_REWARD_ROLLOUTS = 3


class RunLogger:
    def __init__(self, config: Config, tracker: Tracker, tokenizer: Any, rollouts: int) -> None:
        self.config, self.tracker, self.tokenizer, self.rollouts = config, tracker, tokenizer, rollouts
        self.watch = Stopwatch()
        self.phases = self.watch.phases
        self._last_step: Metrics = {}
        self._faults: Counter[str] = Counter()
        self._zero_rollouts = 0

    def rollout(self, rollout_id: int, summary: Summary) -> Metrics:
        """Keeps a few samples, and returns the metrics of all."""
        self.tracker.keep_samples(rollout_id, summary, self.tokenizer)
        zero = summary.examples and not any(map(any, summary.rewards))
        self._zero_rollouts = self._zero_rollouts + 1 if zero else 0
        algorithm = self.config.algorithm
        if (
            self._zero_rollouts == ZERO_REWARD_ROLLOUTS
            and algorithm.uses_advantages
            and not algorithm.use_opd
        ):
            sample = summary.examples[0][0]
            log.warning(
                f"every reward was 0 in {ZERO_REWARD_ROLLOUTS} rollouts in a row, so nothing is learned. "
                f"One response ends {sample.response[-300:]!r}, and its label is {sample.label!r:.100}"
            )
        return rollout_metrics(summary, self.config.tracking)

    def step(self, metrics: Metrics) -> None:
        """Of one optimizer step."""
        self.tracker.log(metrics)
        self._last_step = metrics

    def finish_rollout(self, rollout_id: int, metrics: Metrics) -> None:
        metrics = metrics | self.watch.lap()
        faults = {f"faults/{kind}s": count for kind, count in self._faults.items()}
        self.tracker.log({"rollout/step": rollout_id} | metrics | faults)
        left = self.phases.forecast(metrics["perf/step_time"], self.rollouts - rollout_id - 1)
        log.info(step_line(rollout_id, self.rollouts, metrics | self._last_step) + left)

    def evaluation(self, trained: int, summaries: dict[str, Summary], metrics: Metrics) -> None:
        self.tracker.keep_evaluation(trained, summaries, self.tokenizer)
        self.tracker.log({"eval/step": trained} | metrics)
        scores = (f"eval/{name} {metrics.get(f'eval/{name}', float('nan')):.3f}" for name in summaries)
        log.info(f"{'  '.join(scores)}  after {trained} rollouts")

    def fault(self, kind: str, message: str, rollout_id: int) -> None:
        log.warning(message)
        self._faults[kind] += 1
        self.tracker.event(kind, message, rollout_id)
