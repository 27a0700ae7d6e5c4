"""Runs micro-batches through a model, by Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from slimerl.types.batch import MicroBatch
from slimerl.types.objective import Sums
from slimerl.types.trainer import PassResult
from slimerl_megatron.objectives import StageOutput
from slimerl_megatron.packed import PackedBatch


@dataclass(frozen=True, kw_only=True)
class _Finished:
    """What is kept of a micro-batch until its pass ends. The tensors are still on the device."""

    sequences: MicroBatch
    per_token: Tensor  # [loss tokens]
    sums: dict[str, Tensor | int]


def run_pass(
    module: Any,
    batches: Iterator[PackedBatch],
    *,
    count: int,
    last_stage: Callable[[Tensor, PackedBatch], StageOutput],
    train: bool,
    side_loss: Callable[[Tensor, PackedBatch], Sums] | None = None,
) -> PassResult:
    """Run `count` micro-batches forward and, with `train`, backward.

    Nothing in the loop waits for the GPU, so each micro-batch is packed while the one before it runs.
    `side_loss` gets the last stage's hidden states too, and runs its own backward pass.
    """

    def forward(batches: Iterator[PackedBatch], module: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        batch = next(batches)
        images = batch.encode_images(getattr(module, "module", module))
        hidden = module(
            batch.tokens,
            None,  # positions and the mask are in `batch.params`
            None,
            decoder_input=images.embedded,
            extra_block_kwargs={"context": images.deepstack},
            packed_seq_params=batch.params,
            output_processor=lambda hidden_states, **unused: hidden_states,
        )

        def finish(hidden: Tensor) -> tuple[Tensor, int, _Finished]:
            side_sums = side_loss(hidden, batch) if side_loss else {}
            output = last_stage(hidden, batch)
            sums = {name: total.detach() for name, total in (output.sums | side_sums).items()}
            finished = _Finished(
                sequences=batch.sequences,
                per_token=output.per_token.detach(),
                sums={**batch.counts(), **sums},
            )
            return output.loss.clone(), 0, finished  # Megatron's count of tokens is not used

        return hidden, finish

    module.train(train)
    with torch.set_grad_enabled(train):
        finished = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=batches,
            model=module,
            num_microbatches=count,
            seq_length=1,  # unused: the stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not train,
        )
    # The last stage's TP and CP ranks all have the same results, so only the first of them reports.
    if not finished or parallel_state.get_tensor_and_context_parallel_group().rank() > 0:
        return PassResult()
    return _collect(finished)


def _collect(finished: list[_Finished]) -> PassResult:
    """Copy a pass's results to the host: each sequence's values, and the total of each sum."""
    sequences = [sequence for batch in finished for sequence in batch.sequences]
    per_token = torch.cat([batch.per_token for batch in finished]).cpu().numpy()
    ends = np.cumsum([len(sequence.targets) for sequence in sequences], dtype=np.int64)
    outputs = {}
    for sequence, end in zip(sequences, ends, strict=True):
        outputs[sequence.index] = per_token[end - len(sequence.targets) : end]

    totals: dict[str, Any] = {}
    for batch in finished:
        for name, value in batch.sums.items():
            totals[name] = totals.get(name, 0) + value
    return PassResult(outputs=outputs, sums={name: float(total) for name, total in totals.items()})
