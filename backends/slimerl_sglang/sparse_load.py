"""Writes only the changed elements of Hugging Face tensors into a model, through its own `load_weights`.

A loader cuts, joins and transposes each tensor, and copies the result into a parameter. Here it is given
tensors that take a mask of their changed elements through those steps, and whose copy obeys the mask. So
no family needs a table of its fused and split parameters. Any other use of such a tensor raises.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from slimerl.algorithms.weight_delta import INTEGERS, Change

aten = torch.ops.aten
# These only choose and order the elements of their first argument.
REARRANGING = {
    aten.alias,
    aten.clone,
    aten.detach,
    aten.expand,
    aten.permute,
    aten.select,
    aten.slice,
    aten.split,
    aten.split_with_sizes,
    aten.squeeze,
    aten.t,
    aten.transpose,
    aten.unbind,
    aten.unsqueeze,
    aten._unsafe_view,
}
# These compute each element from that element alone.
ELEMENTWISE = {aten.exp.default, aten.neg.default}

type Loader = Callable[[Iterable[tuple[str, Tensor]]], object]


def load_changes(model: nn.Module, load_weights: Loader, changes: list[Change]) -> None:
    """Load the changes. If this raises, some of them may have been written."""
    held = frozenset(_storage(tensor) for tensor in itertools.chain(model.parameters(), model.buffers()))
    tensors = []
    for change in changes:
        tensor = change.values
        if tensor.numel() != 1:  # a delta always holds a single element, which loaders read by `item`
            tensor = Masked(tensor, change.changed, held)
        tensors.append((change.name, tensor))
    load_weights(tensors)


def transform_before_copying(model: nn.Module) -> None:
    """Make the loader of Mamba-2's rates take -exp of A_log first, and copy second.

    SGLang's own copies first, and would then take -exp of the unchanged elements a second time.
    """
    for name, parameter in model.named_parameters():
        if name.endswith(".mixer.A"):
            parameter.weight_loader = _load_rates  # type: ignore[attr-defined]


def _load_rates(rates: Tensor, log_rates: Tensor) -> None:
    from sglang.srt.model_loader.weight_utils import sharded_weight_loader

    sharded_weight_loader(0)(rates, -log_rates.to(rates.device, torch.float32).exp())


class Masked(Tensor):
    """A tensor whose elements are known only where they changed. `held` has the model's storages."""

    known: Tensor
    changed: Tensor
    held: frozenset[int]

    def __new__(cls, known: Tensor, changed: Tensor, held: frozenset[int]) -> "Masked":
        tensor = Tensor._make_wrapper_subclass(
            cls, known.shape, strides=known.stride(), dtype=known.dtype, device=known.device
        )
        tensor.known = known
        tensor.changed = changed
        tensor.held = held
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Masked(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *rest = args
        if op is aten.copy_.default and not isinstance(first, Masked):
            return rest[0]._write_into(first)
        if op.overloadpacket in REARRANGING or op is aten.view.default:
            known = op(first.known, *rest, **kwargs)
            changed = op(first.changed, *rest, **kwargs)
            if isinstance(known, Tensor):
                return Masked(known, changed, first.held)
            return [Masked(*pair, first.held) for pair in zip(known, changed, strict=True)]
        if op in ELEMENTWISE:
            return Masked(op(first.known), first.changed, first.held)
        if op is aten.cat.default and all(isinstance(each, Masked) for each in first):
            known = op([each.known for each in first], *rest, **kwargs)
            changed = op([each.changed for each in first], *rest, **kwargs)
            return Masked(known, changed, first[0].held)
        if op is aten._to_copy.default:
            changed = op(first.changed, **kwargs | {"dtype": torch.bool})
            return Masked(op(first.known, **kwargs), changed, first.held)
        if op is aten.zero_.default:  # as for a bias that only the first TP rank adds
            first.known.zero_()
            first.changed.fill_(True)
            return first
        # In inference mode, operations such as `narrow` arrive before they are reduced to those above.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        raise NotImplementedError(f"its loader applies {op} to a weight, which needs all of the elements")

    def _write_into(self, target: Tensor) -> Tensor:
        if target.numel() and _storage(target) not in self.held:
            raise NotImplementedError("its loader copies a weight into a tensor that the model does not hold")
        integers = INTEGERS[target.itemsize]  # FP8 has no `where`
        bits = target.detach().view(integers)
        new_bits = self.known.to(target.device, target.dtype).view(integers)
        torch.where(self.changed.to(target.device), new_bits, bits, out=bits)
        return target


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
