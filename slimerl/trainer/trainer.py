"""Trains on a rollout: runs the forward passes that its advantages need, and then its optimizer steps.

Advantages and loss weights are fixed here, where the whole rollout is known. The ranks only sum gradients.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from slimerl.algorithms.credit import assign_advantages
from slimerl.batching.convert import needed_fields, to_batch
from slimerl.batching.split import split_step
from slimerl.batching.steps import StepBatch, divide
from slimerl.config.options import Config
from slimerl.plan.plan import Plan
from slimerl.tracking.run_logger import RunLogger
from slimerl.trainer.gap import check_gap, current_targets, gap_metric
from slimerl.trainer.meter import POLICY_STEP, PassMeter
from slimerl.types.batch import Metrics, Progress, RolloutBatch, Sequence, Shares
from slimerl.types.errors import log
from slimerl.types.hooks import Hooks
from slimerl.types.sample import Sample
from slimerl.types.trainer import PassResult, Ranks, Role, Step, TrainerRank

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


@dataclass
class Trainer:
    config: Config
    plan: Plan
    hooks: Hooks
    ranks: Ranks
    progress: Progress
    logger: RunLogger

    async def train(self, batch: RolloutBatch, probes: Collection[Sample] = ()) -> None:
        """Adds to the batch's metrics. `probes` are checked against the trainer's weights, not trained."""
        with self.logger.watch("train"):
            batch.metrics |= await _RolloutTraining(self, batch).run(probes)
            every, plan = self.config.model.ref_update_interval, self.plan.trainer
            if every and plan and plan.reference and (batch.rollout_id + 1) % every == 0:
                await self.ranks.all(TrainerRank.refresh_reference)


@dataclass
class TrainStep:
    """One optimizer step's part of the rollout."""

    step: Step
    batch: StepBatch
    computed: list[Sequence]  # those of the batch that are run
    shares: Shares  # the same, by DP rank


class _RolloutTraining:
    def __init__(self, trainer: Trainer, batch: RolloutBatch) -> None:
        assert trainer.plan.trainer
        self.trainer, self.batch, self.ranks = trainer, batch, trainer.ranks
        self.config, self.model, self.plan = trainer.config, trainer.plan.model, trainer.plan.trainer
        self.options, self.first_step = self.config.algorithm, trainer.progress.steps
        self.critic_only = self.plan.critic and batch.rollout_id < self.options.num_critic_only_steps
        self.meter = PassMeter(self.model, len(self.plan.slots))

    async def run(self, probes: Collection[Sample]) -> Metrics:
        # Advantages that need no pass come first, since they decide which samples are run at all.
        early = self._assign_advantages() if self.plan.skip_zero_advantages else None
        parts = self._divide()
        for part in parts:
            await self._score(part)
        rewards = self._assign_advantages() if early is None else early
        if self.batch.sequences and (edit := self.trainer.hooks.edit_batch):
            edit(self.batch, rewards)
            parts = self._divide()

        limit, first = self.plan.max_logprob_gap, next((p for p in parts if p.computed), None)
        judged = await self._check_probes(probes, first, limit) if limit else 0
        for part in parts:
            self.trainer.logger.step(await self._step(part, first=part is first))
            if part is first and limit:
                judged += check_gap(self.batch, limit)
        self.trainer.progress.steps += len(parts)
        checked: Metrics = {"rollout/weights_unchecked": int(not judged)} if limit else {}
        return self._summary(self.batch.sequences, rewards) | checked

    async def _check_probes(self, probes: Collection[Sample], first: TrainStep | None, limit: float) -> int:
        """Of the engines that have no current token in the first step. Returns the tokens judged."""
        computed = first.computed if first and probes else ()
        covered = {self.batch.engines[s.index] for s in computed if current_targets(self.batch, s).any()}
        if not (needed := [probe for probe in probes if probe.engine not in covered]):
            return 0
        fields = {x: why for x, why in needed_fields(self.config).items() if x != "teacher_log_probs"}
        batch = replace(to_batch(needed, self.model, fields), rollout_id=self.batch.rollout_id)
        step = Step(batch.rollout_id, 0, self.first_step, 1, probe=True)
        result = await self.ranks.run(TrainerRank.score, "policy", step, self._split(batch.sequences))
        for sequence in batch.sequences:
            sequence.columns["log_probs"] = result.outputs[sequence.index]
        return check_gap(batch, limit)

    def _assign_advantages(self) -> np.ndarray:
        """Returns the rewards after the baseline."""
        batch = self.batch
        if not (self.options.uses_advantages and batch.sequences):
            return np.array(batch.rewards)
        rewards = np.array(batch.final_rewards or batch.rewards)
        return assign_advantages(batch.sequences, rewards, self.options, final=bool(batch.final_rewards))

    def _divide(self) -> list[TrainStep]:
        size, parts = self.config.batch.global_batch_size or 1, []
        steps = self.plan.steps_per_rollout or max(1, self.batch.size // size)
        for i, batch in enumerate(divide(self.batch.sequences, steps, self.options)):
            computed = [sequence for sequence in batch.sequences if len(sequence.targets)]
            if self.plan.skip_zero_advantages:
                computed = _with_advantage(computed)
            step = Step(self.batch.rollout_id, i, self.first_step + i, batch.normalizer)
            parts.append(TrainStep(step, batch, computed, self._split(computed)))
        return parts

    def _split(self, sequences: list[Sequence]) -> Shares:
        return split_step(sequences, self.plan.data_parallel, self.plan.packing, self.model.forward_flops)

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

    async def _score(self, part: TrainStep) -> None:
        needed: dict[Role, bool] = {
            "policy": self._needs_old_policy(part.step),
            "reference": self.plan.reference,
            "teacher": self.plan.teacher,
            "critic": self.plan.critic,
        }
        for role, column in COLUMNS.items():
            if not needed[role]:
                continue
            for sequence in part.batch.sequences:
                if not len(sequence.targets):
                    sequence.columns[column] = np.empty(0, np.float32)
            if part.computed:
                start = time.perf_counter()
                result = await self.ranks.run(TrainerRank.score, role, part.step, part.shares)
                self.meter.take(column, time.perf_counter() - start, result, backward=False)
                for sequence in part.computed:
                    sequence.columns[column] = result.outputs[sequence.index]

    async def _step(self, part: TrainStep, first: bool) -> Metrics:
        """`first` says that the weights have not moved since the rollout began."""
        metrics: Metrics = {"global_batch_size": part.batch.trajectories}
        if not part.computed:
            log.warning(f"step {part.step.number} is skipped: it has no token with a loss and a valid reward")
            metrics["skipped"] = 1
        else:
            if self.plan.critic:
                result = await self._optimizer_step("critic", part, "critic_train")
                metrics |= {f"critic-{name}": value for name, value in (result.sums | result.stats).items()}
            if not self.critic_only:
                metrics |= await self._train_policy(part, first)
            if self.options.use_opd:
                sums = (s.weight * s.columns["opd_reverse_kl"].sum() for s in part.computed)
                metrics["opd_reverse_kl"] = float(sum(sums))
        named = {f"train/{name}": value for name, value in metrics.items()}
        return {"train/step": part.step.number} | named | gap_metric(part.computed)

    async def _train_policy(self, part: TrainStep, first: bool) -> Metrics:
        result = await self._optimizer_step("policy", part, POLICY_STEP)
        if first:
            for sequence in part.computed:
                sequence.columns.setdefault("log_probs", result.outputs[sequence.index])
        share = _weight(part.computed) / _weight(part.batch.sequences)
        means = {name: result.sums[name] / share for name in DIAGNOSTICS if name in result.sums}
        return result.sums | means | result.stats

    async def _optimizer_step(self, role: Role, part: TrainStep, phase: str) -> PassResult:
        start = time.perf_counter()
        await self.ranks.all(TrainerRank.begin, role, part.step)
        result = await self.ranks.run(TrainerRank.accumulate, role, part.step, part.shares)
        for stats in await self.ranks.all(TrainerRank.step, role, part.step):
            result.add(stats)
        self.meter.take(phase, time.perf_counter() - start, result, backward=True)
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
