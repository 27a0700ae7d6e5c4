"""Applies an engine's only adapter by plain matrix products.

SGLang's kernels let each token have its own adapter, and so give a decode step's few tokens to a few of the
GPU's cores. Here the pool has one slot, of the adapter's rank, which holds zeros for the base model.
"""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.lora.backend.lora_registry import LORA_SUPPORTED_BACKENDS, register_lora_backend
from torch import Tensor


def register(name: str) -> None:
    """SGLang's back end of that name still prepares the batches."""
    register_lora_backend(name)(functools.partial(_extended, LORA_SUPPORTED_BACKENDS[name]))


def _extended(stock: Callable[[], type]) -> type:
    return type("OneAdapterBackend", (OneAdapter, stock()), {})


class OneAdapter:
    """The names are SGLang's. Weights are [slots, outputs, inputs]."""

    batch_info: Any

    def run_lora_a_sgemm(self, x: Tensor, weights: Tensor, **unused: Any) -> Tensor:
        return (x @ weights[0].T).mul_(self.batch_info.scalings[0])

    def run_lora_b_sgemm(self, x: Tensor, weights: Tensor, base_output: Tensor, **unused: Any) -> Tensor:
        base_output[:, : weights.shape[1]].addmm_(x, weights[0].T)  # logits are padded
        return base_output

    def run_qkv_lora(self, x: Tensor, qkv_lora_a: Tensor, qkv_lora_b: Tensor, **others: Any) -> Tensor:
        return self._add_to_parts(x, qkv_lora_a, qkv_lora_b, **others)

    def run_gate_up_lora(
        self, x: Tensor, gate_up_lora_a: Tensor, gate_up_lora_b: Tensor, **others: Any
    ) -> Tensor:
        return self._add_to_parts(x, gate_up_lora_a, gate_up_lora_b, **others)

    def _add_to_parts(
        self, x: Tensor, a: Tensor, b: Tensor, output_offset_cpu: Tensor, base_output: Tensor, **unused: Any
    ) -> Tensor:
        """Each projection of a fused layer has its own rows of A and of B."""
        bounds = output_offset_cpu.tolist()
        for i, low in enumerate(self.run_lora_a_sgemm(x, a).split(b.shape[-1], dim=1)):
            part = slice(bounds[i], bounds[i + 1])
            base_output[:, part].addmm_(low, b[0, part].T)
        return base_output
