"""Keeps an engine's only adapter on the device where it arrives, and applies it by plain matrix products.

SGLang is made for many adapters. It would copy an adapter to the host, join and pin it there, and bring it
back. Its kernels let each token have its own adapter, and so use only a few of a GPU's cores in a decode
step. Here SGLang's pool has one slot, of the adapter's rank, which holds zeros for the base model.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.utils import get_layer_id
from sglang.srt.lora.backend.lora_registry import LORA_SUPPORTED_BACKENDS, register_lora_backend
from sglang.srt.plugins.hook_registry import HookType
from torch import Tensor

from slimerl_sglang.hooks import add_hook

TAKE_ADAPTER = "sglang.srt.lora.lora.LoRAAdapter.initialize_weights_from_tensors"


def register(name: str) -> None:
    """Extend SGLang's LoRA back end of that name, which still prepares the batches."""
    register_lora_backend(name)(functools.partial(_extended, LORA_SUPPORTED_BACKENDS[name]))
    add_hook(TAKE_ADAPTER, _take_adapter, HookType.REPLACE)


def _take_adapter(adapter: Any, tensors: dict[str, Tensor]) -> None:
    """Take the tensors where they lie. Copy those that stay in the bucket, which the trainer will free."""
    for name, tensor in tensors.items():
        adapter.layers[get_layer_id(name)].weights[name] = tensor
    adapter._normalize_weights()
    in_bucket = {tensor.data_ptr() for tensor in tensors.values()}
    for layer in adapter.layers:
        layer.weights |= {name: x.clone() for name, x in layer.weights.items() if x.data_ptr() in in_bucket}
    torch.get_device_module().synchronize()


def _extended(stock: Callable[[], type]) -> type:
    """Return the class of SGLang's back end, with our products in place of its own."""
    return type("OneAdapterBackend", (OneAdapter, stock()), {})


class OneAdapter:
    """The products of a LoRA back end, under SGLang's names. Weights are [slots, outputs, inputs]."""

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
        """Add the adapter of a fused layer, in which each projection has its own rows of A and of B."""
        bounds = output_offset_cpu.tolist()
        rank = b.shape[-1]
        for i, low_rank in enumerate(self.run_lora_a_sgemm(x, a).split(rank, dim=1)):
            part = slice(bounds[i], bounds[i + 1])
            base_output[:, part].addmm_(low_rank, b[0, part].T)
        return base_output
