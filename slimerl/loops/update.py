"""Trains on one rollout: the passes that its advantages need, and then its optimizer steps."""

import logging
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from slimerl.algorithms.advantages import overlong_penalty
from slimerl.algorithms.credit import assign_advantages
from slimerl.backend import PassResult, Role, Step
from slimerl.batching.convert import to_sequences
from slimerl.batching.sequence import MicroBatch, Sequence
from slimerl.batching.split import split_step
from slimerl.batching.steps import StepBatch, divide
from slimerl.compat import train_data
from slimerl.config.options import Config
from slimerl.config.plan import Plan
from slimerl.data.sample import Sample
from slimerl.errors import UsageError
from slimerl.loops.gap import check_gap, gap_metric
from slimerl.plugins import hook

log = logging.getLogger("slimerl")

type Metrics = dict[str, float]

COUNTS = ("tokens", "attended", "loss_tokens")
# Means that skipped samples have no part in. Their share of a loss term is exactly zero instead.
DIAGNOSTICS = ("entropy_loss", "ppo_kl", "tis", "tis_abs", "tis_clipfrac")
COLUMN_METRICS = ("log_probs", "ref_log_probs", "rollout_log_probs", "teacher_log_probs", "kl", "advantages", "returns", "values")  # fmt: skip


class Passes(Protocol):
    async def run(
        self, method: str, role: Role, step: Step, shares: list[list[MicroBatch]]
    ) -> PassResult: ...


@dataclass
class _Part:
    step: Step
    batch: StepBatch
    computed: list[Sequence]
    shares: list[list[MicroBatch]]


@dataclass
class Update:
    config: Config
    plan: Plan
    args: Namespace
    trainer: Passes
    report: Callable[[Metrics], None]  # takes each step's metrics
    rollout_id: int
    first_step: int
    seconds: Counter[str] = field(default_factory=Counter)
    work: Counter[str] = field(default_factory=Counter)

    async def run(self, samples: list[Sample]) -> tuple[int, Metrics]:
        """Returns the number of steps, and the rollout's metrics."""
        trainer = self.plan.trainer
        assert trainer
        options, plugins = self.config.algorithm, self.config.plugins
        samples, raw, given = self._rewards(samples)
        sequences = to_sequences(samples, self.plan.model, self._needed_fields())
        steps = trainer.steps_per_rollout or max(
            1, len(samples) // (self.config.batch.global_batch_size or 1)
        )

        def assign() -> np.ndarray:
            if not (options.uses_advantages and sequences):
                return raw
            return assign_advantages(sequences, raw if given is None else given, options, given is not None)

        rewards = assign() if trainer.skip_zero_advantages else None
        parts = self._divide(sequences, steps)
        critic_only = self.rollout_id < options.num_critic_only_steps
        for part in parts:
            await self._score(part, critic_only)
        if rewards is None:
            rewards = assign()
        if sequences and (edit := hook(plugins.rollout_data_postprocess_path)):
            data = train_data.as_train_dict(sequences, samples, raw, rewards)
            edit(self.args, self.rollout_id, data)
            train_data.take_edits(data, sequences)
            parts = self._divide(sequences, steps)

        for part in parts:
            self.report(await self._step(part, critic_only))
            if part.step.index == 0 and trainer.max_logprob_gap:
                check_gap(sequences, samples, self.rollout_id, trainer.max_logprob_gap)
        return steps, self._summary(sequences, rewards)

    def _rewards(self, samples: list[Sample]) -> tuple[list[Sample], np.ndarray, np.ndarray | None]:
        """The samples that have a reward, those rewards, and the final ones if a plug-in made any."""
        config, given = self.config, None
        if convert := hook(config.plugins.custom_convert_samples_to_train_data_path):
            samples = train_data.samples_from(convert(self.args, samples), samples)
            raw = given = [sample.reward for sample in samples]
        elif process := hook(config.plugins.custom_reward_post_process_path):
            samples = [sample for sample in samples if sample.reward is not None]
            raw, given = process(self.args, samples)
            if not len(raw) == len(given) == len(samples):
                raise UsageError(
                    f"--custom-reward-post-process-path must return two lists of {len(samples)} rewards"
                )
        else:
            raw = [
                sample.score(config.reward.reward_key) if config.algorithm.uses_advantages else 0.0
                for sample in samples
            ]
        limit = config.sampling.rollout_max_response_len or 0
        penalties = [overlong_penalty(sample.response_length, limit, config.algorithm) for sample in samples]
        shaped = np.array(raw, float) - penalties  # None becomes NaN
        final = shaped if given is None else np.array(given, float) - penalties
        valid = np.isfinite(shaped) & np.isfinite(final)
        kept = [sample for sample, is_valid in zip(samples, valid, strict=True) if is_valid]
        return kept, shaped[valid], None if given is None else final[valid]

    def _needed_fields(self) -> dict[str, str]:
        options, needed = self.config.algorithm, {}
        if options.use_tis or options.use_rollout_logprobs or self.config.plugins.custom_tis_function_path:
            needed["rollout_log_probs"] = "importance sampling"
        if options.use_opd and not options.opd_teacher_load:
            needed["teacher_log_probs"] = "--use-opd"
        if options.use_rollout_routing_replay:
            needed["rollout_routed_experts"] = "--use-rollout-routing-replay"
        return needed

    def _divide(self, sequences: list[Sequence], steps: int) -> list[_Part]:
        trainer = self.plan.trainer
        assert trainer
        parts = []
        for i, batch in enumerate(divide(sequences, steps, self.config.algorithm)):
            computed = [sequence for sequence in batch.sequences if len(sequence.targets)]
            if trainer.skip_zero_advantages:
                # If none is left, one group still runs: it measures the gap.
                useful = [sequence for sequence in computed if sequence.columns["advantages"].any()]
                computed = useful or [
                    sequence for sequence in computed if sequence.group == computed[0].group
                ]
            shares = split_step(
                computed, trainer.data_parallel, trainer.packing, self.plan.model.forward_flops
            )
            parts.append(
                _Part(
                    Step(self.rollout_id, i, self.first_step + i, batch.normalizer), batch, computed, shares
                )
            )
        return parts

    async def _score(self, part: _Part, critic_only: bool) -> None:
        trainer = self.plan.trainer
        assert trainer
        config, options = self.config, self.config.algorithm
        # Otherwise the old policy is the one that the step starts from, and its own pass gives the log-probs.
        moved = part.step.index > 0 and (not options.use_rollout_logprobs or options.use_routing_replay)
        wanted_early = options.kl_coef or options.use_opd or critic_only or config.model.hidden_dropout
        hooked = config.plugins.rollout_data_postprocess_path or config.plugins.custom_loss_function_path
        passes: list[tuple[Role, str, object]] = [
            ("policy", "log_probs", options.uses_advantages and (moved or wanted_early or hooked)),
            ("reference", "ref_log_probs", trainer.reference),
            ("teacher", "teacher_log_probs", trainer.teacher),
            ("critic", "values", trainer.critic),
        ]
        for role, column, needed in passes:
            if needed:
                outputs = (await self._pass("score", role, part, column)).outputs if part.computed else {}
                for sequence in part.batch.sequences:
                    if sequence.index in outputs or not len(sequence.targets):
                        sequence.columns[column] = outputs.get(sequence.index, np.empty(0, np.float32))

    async def _step(self, part: _Part, critic_only: bool) -> Metrics:
        assert self.plan.trainer
        metrics: Metrics = {"global_batch_size": part.batch.trajectories}
        if not part.computed:
            log.warning(f"step {part.step.number} is skipped: it has no token with a loss and a valid reward")
            metrics["skipped"] = 1
        if part.computed and self.plan.trainer.critic:
            result = await self._pass("train", "critic", part, "critic_train")
            metrics |= {f"critic-{name}": value for name, value in (result.sums | result.stats).items()}
        if part.computed and not critic_only:
            result = await self._pass("train", "policy", part, "actor_train")
            share = _weight(part.computed) / _weight(part.batch.sequences)
            metrics |= {
                name: total / share if name in DIAGNOSTICS else total for name, total in result.sums.items()
            }
            metrics |= result.stats
            for sequence in part.computed if part.step.index == 0 else ():
                sequence.columns.setdefault("log_probs", result.outputs[sequence.index])
        if part.computed and self.config.algorithm.use_opd:
            metrics["opd_reverse_kl"] = sum(
                s.weight * float(s.columns["opd_reverse_kl"].sum()) for s in part.computed
            )
        named = {f"train/{name}": value for name, value in metrics.items()}
        return {"train/step": part.step.number} | named | gap_metric(part.computed)

    async def _pass(self, method: str, role: Role, part: _Part, phase: str) -> PassResult:
        start = time.perf_counter()
        result = await self.trainer.run(method, role, part.step, part.shares)
        self.seconds[phase] += time.perf_counter() - start  # type: ignore[assignment]
        tokens, attended, loss_tokens = (int(result.sums.pop(name)) for name in COUNTS)
        self.work[phase] += self.plan.model.forward_flops(tokens, attended, loss_tokens) * (
            3 if method == "train" else 1
        )
        self.work["computed"] += tokens * (phase == "actor_train")
        self.work["peak_memory"] = max(self.work["peak_memory"], int(result.stats.pop("peak_memory", 0)))
        return result

    def _summary(self, sequences: list[Sequence], rewards: np.ndarray) -> Metrics:
        assert self.plan.trainer
        metrics = {"rollout/rewards": float(rewards.mean())} if sequences else {}
        for name in COLUMN_METRICS:
            if means := [s.columns[name].mean() for s in sequences if name in s.columns and len(s.targets)]:
                metrics[f"rollout/{name}"] = float(np.mean(means))
        for phase, seconds in self.seconds.items():
            metrics[f"perf/{phase}_time"] = seconds
            metrics[f"perf/{phase}_tflops"] = self.work[phase] / seconds / len(self.plan.trainer.slots) / 1e12
        if "actor_train" in self.seconds:
            tokens = sum(len(sequence.tokens) for sequence in sequences)
            metrics["perf/actor_train_tok_per_s"] = tokens / self.seconds["actor_train"]
            metrics["perf/tokens_saved_ratio"] = 1 - self.work["computed"] / tokens
        if self.work["peak_memory"]:
            metrics["memory/gpu_peak_gib"] = self.work["peak_memory"] / 2**30
        return metrics


def _weight(sequences: list[Sequence]) -> float:
    return sum(sequence.weight * len(sequence.targets) for sequence in sequences)
