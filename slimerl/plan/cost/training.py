"""Times the trainer's turn: its passes through the pipeline, and its optimizer steps."""

import math
from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.options.training import BatchOptions
from slimerl.plan.cost.machine import Machine
from slimerl.plan.cost.passes import MicroBatch, PassCost
from slimerl.plan.lengths import Lengths
from slimerl.plan.memory import BF16, FP32, parameters_on_a_rank
from slimerl.plan.plan import TrainerPlan

LOCKSTEP = 1.08  # simulated: DP ranks that share experts wait for each other in every micro-batch
PACKING = 0.9  # assumed: how full a micro-batch gets
ADAM_BYTES = 9 * FP32  # that a step moves for a parameter, with the gradient's norm and the copy to bf16
HOST_BANDWIDTH = 25e9  # assumed: one rank's share of the host memory's bytes a second


def training_seconds(
    model: Architecture, trainer: TrainerPlan, machine: Machine, batch: BatchOptions, lengths: Lengths
) -> float:
    """Time the training on one rollout, of which no sample is skipped."""
    steps = trainer.steps_per_rollout or 1
    samples = max((batch.rollout_batch_size or 1) * batch.n_samples_per_prompt // steps, 1)

    def one_pass(backward: bool, mtp: bool = False) -> float:
        cost = PassCost(model=model, trainer=replace(trainer, mtp=mtp), machine=machine)
        return _pass_seconds(cost, lengths, samples, batch.n_samples_per_prompt, backward)

    optimizer = _optimizer_seconds(model, trainer, machine)
    seconds = steps * (one_pass(backward=True, mtp=trainer.mtp) + optimizer)
    if trainer.critic:
        seconds += steps * (one_pass(backward=True) + optimizer)
    forward_passes = steps * sum([trainer.reference, trainer.teacher, trainer.critic])
    if trainer.old_policy_from is not None:
        forward_passes += steps - trainer.old_policy_from
    if forward_passes:
        seconds += forward_passes * one_pass(backward=False)
    return seconds


def _pass_seconds(cost: PassCost, lengths: Lengths, samples: int, group_size: int, backward: bool) -> float:
    """Time the samples of one optimizer step on the busiest DP rank."""
    trainer = cost.trainer
    parallel = trainer.parallel
    rank_samples = math.ceil(samples / trainer.data_parallel)
    prompt = lengths.mean_prompt / _samples_a_prompt(trainer, lengths, min(group_size, rank_samples))
    sample = prompt + lengths.mean_response
    attended = prompt * lengths.mean_prompt / 2 + lengths.mean_response * (
        lengths.mean_prompt + lengths.mean_keys
    )

    count = min(math.ceil(rank_samples * sample / (PACKING * trainer.packing.max_tokens)), rank_samples)
    if trainer.packing.max_samples:
        count = max(count, math.ceil(rank_samples / trainer.packing.max_samples))
    loss_share = lengths.mean_response / sample
    usual = MicroBatch(tokens=rank_samples * sample / count, keys=attended / sample, loss_share=loss_share)
    usual_seconds = cost.seconds(usual, backward)

    # The longest sample runs whole. It fills and drains the pipeline, and no DP rank can end before it.
    longest = lengths.mean_prompt + lengths.longest_of(samples)
    alone = MicroBatch(tokens=longest, keys=longest / 2, loss_share=loss_share)
    slowest = max(cost.seconds(alone, backward), usual_seconds)

    busy = count * usual_seconds
    expert_ranks = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    if expert_ranks > parallel.tensor_model_parallel_size * parallel.context_parallel_size:
        busy *= LOCKSTEP
    return max(busy, slowest) + (parallel.pipeline_model_parallel_size - 1) * slowest


def _samples_a_prompt(trainer: TrainerPlan, lengths: Lengths, on_a_rank: int) -> float:
    """Return how many samples of a group share a micro-batch, and so one computation of their prompt."""
    if not trainer.packing.share_prefixes:
        return 1
    budget = trainer.packing.most_tokens(lengths.longest_sample, lengths.longest_prompt)
    fitting = (budget - lengths.mean_prompt) / lengths.mean_response
    return max(min(fitting, on_a_rank, trainer.packing.max_samples or on_a_rank), 1)


def _optimizer_seconds(model: Architecture, trainer: TrainerPlan, machine: Machine) -> float:
    """Time the sum of the gradients, Adam's step, and the gathering of the new weights."""
    parallel = trainer.parallel
    ranks = len(trainer.slots)
    stages = parallel.pipeline_model_parallel_size
    tensor = parallel.tensor_model_parallel_size
    expert_ranks = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    trained = trainer.lora.parameters if trainer.lora else model.parameters
    experts = 0 if trainer.lora else model.expert_parameters / (expert_ranks * stages)
    dense = trained / stages if trainer.lora else parameters_on_a_rank(model, trainer) - experts

    exchanged = FP32 + BF16  # a gradient goes out, and a weight comes back
    seconds = machine.gather_seconds(exchanged * dense, ranks // (stages * tensor), stride=tensor)
    seconds += machine.gather_seconds(
        exchanged * experts, ranks // (stages * expert_ranks), stride=expert_ranks
    )
    owned = trained / ranks
    if trainer.optimizer_on_host:
        return seconds + owned * (2 * FP32 / machine.to_host + ADAM_BYTES / HOST_BANDWIDTH)
    return seconds + owned * ADAM_BYTES / machine.bandwidth
