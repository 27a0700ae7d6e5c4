"""Turns rollouts and evaluations into metrics, dumps and console lines."""

import logging
from collections import Counter

from slimerl.compat.rollout_function import evaluation_data
from slimerl.data.dumps import save_dump
from slimerl.data.sample import Group
from slimerl.loops.inputs import Inputs
from slimerl.plugins import hook
from slimerl.rollout.collector import Rollout
from slimerl.tracking.console import step_line
from slimerl.tracking.summaries import eval_metrics, rollout_metrics
from slimerl.tracking.tracker import Tracker

log = logging.getLogger("slimerl")

type Metrics = dict[str, float]

ZERO_REWARD_ROLLOUTS = 3


class Journal:
    def __init__(self, inputs: Inputs, tracker: Tracker) -> None:
        self.inputs, self.config, self.tracker = inputs, inputs.config, tracker
        self._last_step: Metrics = {}
        self._faults: Counter[str] = Counter()
        self._zero_rollouts = self._dropped = 0

    def rollout(self, rollout_id: int, rollout: Rollout, seconds: float) -> None:
        """Adds to the rollout's metrics."""
        config, inputs, samples = self.config, self.inputs, rollout.samples
        if pattern := config.debug.save_debug_rollout_data:
            save_dump(pattern, rollout_id, samples)
        # A plug-in's rewards may be anything until its own post-processing has read them.
        readable = not (
            config.plugins.custom_reward_post_process_path
            or config.plugins.custom_convert_samples_to_train_data_path
        )
        readable |= not any(isinstance(sample.reward, dict) for sample in samples) or bool(
            config.reward.reward_key
        )
        custom = hook(config.plugins.custom_rollout_log_function_path)
        if not (custom and custom(rollout_id, inputs.args, samples, rollout.metrics, seconds)) and readable:
            rollout.metrics |= rollout_metrics(rollout.groups, config.reward.reward_key, config.tracking)
            self.tracker.keep_samples(rollout_id, rollout.groups, inputs.tokenizer, config.reward.reward_key)
            self._warn_of_zero_rewards(rollout)
        rollout.metrics["perf/rollout_time"] = seconds
        if generation := inputs.plan.generation:
            devices = sum(len(engine.slots) or 1 for engine in generation.engines)
            rollout.metrics["perf/tokens_per_gpu_per_sec"] = (
                sum(s.response_length for s in samples) / seconds / devices
            )
            oldest = min((min(s.token_versions) for s in samples if s.token_versions), default=rollout_id)
            rollout.metrics["rollout/max_staleness"] = rollout_id - oldest
        if inputs.prompts and inputs.prompts.untrained_thoughts:
            rollout.metrics["rollout/untrained_thoughts"] = inputs.prompts.untrained_thoughts
        if inputs.prompts and (dropped := inputs.prompts.dropped):
            rollout.metrics["rollout/prompts_dropped"] = dropped
            if dropped > 2 * self._dropped:
                log.warning(
                    f"{dropped} prompts so far were dropped: "
                    f"longer than {inputs.prompts.max_prompt_len} tokens"
                )
                self._dropped = dropped

    def step(self, metrics: Metrics) -> None:
        self.tracker.log(metrics)
        self._last_step = metrics

    def finish(self, rollout_id: int, metrics: Metrics) -> None:
        faults = {f"faults/{kind}s": count for kind, count in self._faults.items()}
        self.tracker.log({"rollout/step": rollout_id} | metrics | faults)
        log.info(step_line(rollout_id, self.inputs.num_rollout, metrics | self._last_step))

    def evaluation(self, trained: int, results: dict[str, list[Group]], metrics: Metrics) -> None:
        config = self.config
        keys = dict.fromkeys(results, config.evaluation.eval_reward_key or config.reward.reward_key)
        keys |= {spec.name: spec.reward_key for spec, _ in self.inputs.eval_sets}
        if (pattern := config.debug.save_debug_rollout_data) and "{rollout_id}" in pattern:
            samples = [sample for groups in results.values() for group in groups for sample in group]
            save_dump(pattern, f"eval_{trained}", samples)
        custom = hook(config.plugins.custom_eval_rollout_log_function_path)
        if custom and custom(trained, self.inputs.args, evaluation_data(results, keys), metrics):
            return
        for name, groups in results.items():
            metrics |= eval_metrics(name, groups, keys[name])
        metrics |= {
            f"eval/{spec.name}/prompts_dropped": p.dropped for spec, p in self.inputs.eval_sets if p.dropped
        }
        self.tracker.log({"eval/step": trained} | metrics)
        scores = (f"eval/{name} {metrics.get(f'eval/{name}', float('nan')):.3f}" for name in results)
        log.info(f"{'  '.join(scores)}  after {trained} rollouts")

    def fault(self, kind: str, message: str, rollout_id: int) -> None:
        log.warning(message)
        self._faults[kind] += 1
        self.tracker.event(kind, message, rollout_id)

    def _warn_of_zero_rewards(self, rollout: Rollout) -> None:
        algorithm = self.config.algorithm
        zero = all(not sample.score(self.config.reward.reward_key) for sample in rollout.samples)
        self._zero_rollouts = self._zero_rollouts + 1 if zero and rollout.samples else 0
        if (
            self._zero_rollouts == ZERO_REWARD_ROLLOUTS
            and algorithm.uses_advantages
            and not algorithm.use_opd
        ):
            sample = rollout.samples[0]
            log.warning(
                f"every reward was 0 in {ZERO_REWARD_ROLLOUTS} rollouts in a row, so nothing is learned. "
                f"One response ends {sample.response[-300:]!r}, and its label is {sample.label!r:.100}"
            )
