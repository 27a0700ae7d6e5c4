"""Runs micro-batches through a model, by Megatron's pipeline schedule."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from slimerl.types.trainer import PassResult
from slimerl_megatron.objectives import Outcome
from slimerl_megatron.packed import PackedBatch


def run_pass(
    module: Any,
    batches: Iterator[PackedBatch],
    count: int,
    objective: Callable[[Tensor, PackedBatch], Outcome],
    train: bool,
) -> PassResult:
    """Nothing in the loop waits for the GPU, so each micro-batch is packed while the last one runs."""

    def forward(batches: Iterator[PackedBatch], module: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        batch = next(batches)
        hidden = module(
            batch.tokens,
            None,
            None,
            decoder_input=batch.embedded(getattr(module, "module", module)),
            packed_seq_params=batch.params,
            output_processor=lambda hidden_states, **unused: hidden_states,
        )

        def finish(hidden: Tensor) -> tuple[Tensor, int, Any]:
            loss, outputs, sums = objective(hidden, batch)
            detached = {name: value.detach() for name, value in sums.items()}
            return loss.clone(), 0, (batch.sequences, batch.counts(), outputs.detach(), detached)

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
    result = PassResult()
    if not finished or parallel_state.get_tensor_and_context_parallel_group().rank() > 0:
        return result
    totals: Counter[str] = Counter()
    outputs = iter(torch.cat([each[2] for each in finished]).cpu().split([len(each[2]) for each in finished]))
    for sequences, counts, _, sums in finished:
        parts = np.split(next(outputs).numpy(), np.cumsum([len(sequence.targets) for sequence in sequences]))
        result.outputs |= {sequence.index: part for sequence, part in zip(sequences, parts, strict=False)}
        totals.update(counts | sums)  # type: ignore[arg-type]
    result.sums = {name: float(total) for name, total in totals.items()}
    return result
