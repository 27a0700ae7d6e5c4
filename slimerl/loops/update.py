"""Trains on one rollout: the passes that its advantages need, and then its optimizer steps."""

import logging
import time
from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import numpy as np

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
from slimerl.loops.gap import check_gap, current_targets, gap_metric
from slimerl.loops.meter import POLICY_STEP, Meter
from slimerl.loops.rewarded import Rewarded, rewarded
from slimerl.plugins import hook

log = logging.getLogger("slimerl")

type Metrics = dict[str, float]

# The column that each model's forward pass fills.
COLUMNS: dict[Role, str] = {
    "policy": "log_probs",
    "reference": "ref_log_probs",
    "teacher": "teacher_log_probs",
    "critic": "values",
}
LOGGED_COLUMNS = (*COLUMNS.values(), "rollout_log_probs", "kl", "advantages", "returns")
# Means over the samples that were run. In the other metrics, a skipped sample's share is exactly zero.
DIAGNOSTICS = ("entropy_loss", "ppo_kl", "tis", "tis_abs", "tis_clipfrac")


class Passes(Protocol):
    async def run(
        self, method: str, role: Role, step: Step, shares: list[list[MicroBatch]]
    ) -> PassResult: ...


@dataclass
class _Part:
    """One optimizer step's part of the rollout."""

    step: Step
    batch: StepBatch
    computed: list[Sequence]  # those of the batch that are run
    shares: list[list[MicroBatch]]  # the same, by DP rank


@dataclass
class Update:
    config: Config
    plan: Plan
    args: Namespace
    trainer: Passes
    report: Callable[[Metrics], None]  # takes each step's metrics
    rollout_id: int
    first_step: int

    def __post_init__(self) -> None:
        assert self.plan.trainer
        self.trainer_plan, self.options = self.plan.trainer, self.config.algorithm
        self.critic_only = self.trainer_plan.critic and self.rollout_id < self.options.num_critic_only_steps
        self.meter = Meter(self.plan.model, len(self.trainer_plan.slots))

    async def run(self, samples: list[Sample], probes: Collection[Sample] = ()) -> tuple[int, Metrics]:
        """Returns the number of steps, and the rollout's metrics. `probes` are checked, not trained."""
        kept = rewarded(samples, self.config, self.args, self.plan.max_context)
        sequences = to_sequences(kept.samples, self.plan.model, self._needed_fields())
        steps = self._step_count(len(samples))

        # Advantages that need no pass come first, since they decide which samples are run at all.
        early = self._assign(sequences, kept) if self.trainer_plan.skip_zero_advantages else None
        parts = self._divide(sequences, steps)
        for part in parts:
            await self._score(part)
        rewards = self._assign(sequences, kept) if early is None else early

        if sequences and (edit := hook(self.config.plugins.rollout_data_postprocess_path)):
            data = train_data.as_train_dict(sequences, kept.samples, kept.raw, rewards)
            edit(self.args, self.rollout_id, data)
            train_data.take_edits(data, sequences)
            parts = self._divide(sequences, steps)

        limit, first = self.trainer_plan.max_logprob_gap, next((p for p in parts if p.computed), None)
        judged = await self._check_probes(probes, first, kept.samples, limit) if limit else 0
        for part in parts:
            self.report(await self._step(part, first=part is first))
            if part is first and limit:
                judged += check_gap(sequences, kept.samples, self.rollout_id, limit)
        checked: Metrics = {"rollout/weights_unchecked": int(not judged)} if limit else {}
        return steps, self._summary(sequences, rewards) | checked

    async def _check_probes(
        self, probes: Collection[Sample], first: _Part | None, samples: list[Sample], limit: float
    ) -> int:
        """Of the engines that have no current token in the first step. Returns the tokens judged."""
        covered = {
            samples[sequence.index].engine
            for sequence in (first.computed if first and probes else ())
            if current_targets(sequence, samples[sequence.index], self.rollout_id).any()
        }
        needed = [probe for probe in probes if probe.engine not in covered]
        if not needed:
            return 0
        routes = {name: why for name, why in self._needed_fields().items() if name != "teacher_log_probs"}
        sequences, plan = to_sequences(needed, self.plan.model, routes), self.trainer_plan
        shares = split_step(sequences, plan.data_parallel, plan.packing, self.plan.model.forward_flops)
        step = Step(self.rollout_id, 0, self.first_step, 1, probe=True)
        result = await self.trainer.run("score", "policy", step, shares)
        for sequence in sequences:
            sequence.columns["log_probs"] = result.outputs[sequence.index]
        return check_gap(sequences, needed, self.rollout_id, limit)

    def _step_count(self, samples: int) -> int:
        size = self.config.batch.global_batch_size or 1
        return self.trainer_plan.steps_per_rollout or max(1, samples // size)

    def _needed_fields(self) -> dict[str, str]:
        options, needed = self.options, {}
        if options.use_tis or options.use_rollout_logprobs or self.config.plugins.custom_tis_function_path:
            needed["rollout_log_probs"] = "importance sampling"
        if options.use_opd and not options.opd_teacher_load:
            needed["teacher_log_probs"] = "--use-opd"
        if options.use_rollout_routing_replay:
            needed["rollout_routed_experts"] = "--use-rollout-routing-replay"
        return needed

    def _assign(self, sequences: list[Sequence], kept: Rewarded) -> np.ndarray:
        """Gives the sequences their advantages, and returns their rewards after the baseline."""
        if not (self.options.uses_advantages and sequences):
            return kept.raw
        if kept.final is not None:
            return assign_advantages(sequences, kept.final, self.options, final=True)
        return assign_advantages(sequences, kept.raw, self.options)

    def _divide(self, sequences: list[Sequence], steps: int) -> list[_Part]:
        plan, parts = self.trainer_plan, []
        for i, batch in enumerate(divide(sequences, steps, self.options)):
            computed = [sequence for sequence in batch.sequences if len(sequence.targets)]
            if plan.skip_zero_advantages:
                computed = _with_advantage(computed)
            shares = split_step(computed, plan.data_parallel, plan.packing, self.plan.model.forward_flops)
            step = Step(self.rollout_id, i, self.first_step + i, batch.normalizer)
            parts.append(_Part(step, batch, computed, shares))
        return parts

    def _needs_old_policy(self, step: Step) -> bool:
        """If not, the old policy is the one that the step starts from, and the step's own pass serves."""
        options, plugins = self.options, self.config.plugins
        if not options.uses_advantages:
            return False
        ratio_to_engine = options.use_rollout_logprobs and not plugins.custom_tis_function_path
        if step.index > 0 and (not ratio_to_engine or options.use_routing_replay):
            return True
        in_advantages = options.kl_coef or options.use_opd
        no_equal_pass = self.critic_only or self.config.model.hidden_dropout
        hooked = plugins.rollout_data_postprocess_path or plugins.custom_loss_function_path
        return bool(in_advantages or no_equal_pass or hooked)

    async def _score(self, part: _Part) -> None:
        needed: dict[Role, bool] = {
            "policy": self._needs_old_policy(part.step),
            "reference": self.trainer_plan.reference,
            "teacher": self.trainer_plan.teacher,
            "critic": self.trainer_plan.critic,
        }
        for role, column in COLUMNS.items():
            if not needed[role]:
                continue
            for sequence in part.batch.sequences:
                if not len(sequence.targets):
                    sequence.columns[column] = np.empty(0, np.float32)
            if part.computed:
                result = await self._pass("score", role, part, column)
                for sequence in part.computed:
                    sequence.columns[column] = result.outputs[sequence.index]

    async def _step(self, part: _Part, first: bool) -> Metrics:
        """`first` says that the weights have not moved since the rollout began."""
        metrics: Metrics = {"global_batch_size": part.batch.trajectories}
        if not part.computed:
            log.warning(f"step {part.step.number} is skipped: it has no token with a loss and a valid reward")
            metrics["skipped"] = 1
        else:
            if self.trainer_plan.critic:
                result = await self._pass("train", "critic", part, "critic_train")
                metrics |= {f"critic-{name}": value for name, value in (result.sums | result.stats).items()}
            if not self.critic_only:
                metrics |= await self._train_policy(part, first)
            if self.options.use_opd:
                sums = (s.weight * s.columns["opd_reverse_kl"].sum() for s in part.computed)
                metrics["opd_reverse_kl"] = float(sum(sums))
        named = {f"train/{name}": value for name, value in metrics.items()}
        return {"train/step": part.step.number} | named | gap_metric(part.computed)

    async def _train_policy(self, part: _Part, first: bool) -> Metrics:
        result = await self._pass("train", "policy", part, POLICY_STEP)
        if first:
            for sequence in part.computed:
                sequence.columns.setdefault("log_probs", result.outputs[sequence.index])
        share = _weight(part.computed) / _weight(part.batch.sequences)
        means = {name: result.sums[name] / share for name in DIAGNOSTICS if name in result.sums}
        return result.sums | means | result.stats

    async def _pass(self, method: str, role: Role, part: _Part, phase: str) -> PassResult:
        start = time.perf_counter()
        result = await self.trainer.run(method, role, part.step, part.shares)
        self.meter.take(phase, time.perf_counter() - start, result, backward=method == "train")
        return result

    def _summary(self, sequences: list[Sequence], rewards: np.ndarray) -> Metrics:
        metrics = {"rollout/rewards": float(rewards.mean())} if sequences else {}
        scored = [s for s in sequences if "log_probs" in s.columns and len(s.targets)]
        for name in LOGGED_COLUMNS:
            # The engines' mean is there to be compared with the trainer's, so it is over the same samples.
            over = (scored or sequences) if name == "rollout_log_probs" else sequences
            if means := [s.columns[name].mean() for s in over if name in s.columns and len(s.targets)]:
                metrics[f"rollout/{name}"] = float(np.mean(means))
        return metrics | self.meter.metrics(sum(len(sequence.tokens) for sequence in sequences))


def _with_advantage(sequences: list[Sequence]) -> list[Sequence]:
    """If none has any, one group still runs: it measures the gap, and Adam's moments move as they would."""
    useful = [sequence for sequence in sequences if sequence.columns["advantages"].any()]
    return useful or [sequence for sequence in sequences if sequence.group == sequences[0].group]


def _weight(sequences: list[Sequence]) -> float:
    return sum(sequence.weight * len(sequence.targets) for sequence in sequences)
