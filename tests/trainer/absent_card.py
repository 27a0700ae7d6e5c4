"""Compiles our Triton kernels for a card that is not here, by calling the real functions on a CPU."""

import contextlib
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from slimerl.batching.chunks import cut_into_stretches, find_ancestors
from tests.trainer import recurrence


@contextlib.contextmanager
def compiling_for(capability):
    """Compile each kernel that is launched, and run none. Yield the list that collects them."""
    card = mock.Mock()
    card.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    card.get_current_device.return_value = capability  # Triton keeps its kernels by device
    kernels = []

    def launcher(function, grid):
        return lambda *args, **kwargs: kernels.append(function.run(*args, grid=grid, warmup=True, **kwargs))

    with mock.patch.object(driver, "_active", card), mock.patch.object(JITFunction, "__getitem__", launcher):
        yield kernels


def delta_net(key_heads=16, heads=32, dim=128):
    """Launch each kernel of a delta net once. The sizes are those of Qwen3.5-35B-A3B."""
    from slimerl_megatron.device import upload_tables
    from slimerl_megatron.layers.chunk_tiles import CHUNK
    from slimerl_megatron.layers.convolution import FusedConvolution
    from slimerl_megatron.layers.delta_kernels import FusedDeltaRule

    tree = recurrence.forest()
    nodes = len(tree.tokens)
    cpu = torch.device("cpu")
    ancestors = upload_tables(find_ancestors(tree, 3), cpu)
    key = FusedConvolution.apply(
        _zeros(nodes, key_heads * dim), _zeros(key_heads * dim, 4), ancestors, dim, 1.0
    )
    value = FusedConvolution.apply(_zeros(nodes, heads * dim), _zeros(heads * dim, 4), ancestors, dim, None)
    gates = torch.zeros(nodes, heads)
    stretches = upload_tables(cut_into_stretches(tree, CHUNK), cpu)
    output = FusedDeltaRule.apply(key, key, value, gates, gates, stretches)
    output.backward(output)


def mamba(groups=8, heads=128, key_dim=128, value_dim=80):
    """Launch each kernel of Mamba-2 once. The sizes are those of Nemotron-Nano-9B-v2."""
    from slimerl_megatron.device import upload_tables
    from slimerl_megatron.layers.chunk_tiles import CHUNK
    from slimerl_megatron.layers.convolution import FusedConvolution
    from slimerl_megatron.layers.mamba_kernels import FusedScan

    tree = recurrence.forest()
    nodes = len(tree.tokens)
    width = heads * value_dim
    cpu = torch.device("cpu")
    ancestors = upload_tables(find_ancestors(tree, 3), cpu)
    x = _zeros(nodes, width)
    value = FusedConvolution.apply(x, _zeros(width, 4), ancestors, value_dim, None, _zeros(width))
    key = _zeros(nodes, groups, key_dim)
    gates = torch.zeros(nodes, heads)
    stretches = upload_tables(cut_into_stretches(tree, CHUNK), cpu)
    output = FusedScan.apply(key, key, value, gates, gates, torch.zeros(heads), stretches)
    output.backward(output)


def experts(hidden=2048, width=768):
    """Launch each kernel of a layer of experts once. The sizes are those of Qwen3-30B-A3B."""
    from slimerl_megatron.layers import expert_kernels

    rows = _zeros(8, hidden)
    expert_kernels.sum_rows(rows, torch.arange(8)[None])
    expert_kernels.weighted_swiglu_backward(_zeros(8, width), _zeros(8, 2 * width), torch.zeros(8))
    ends = torch.tensor([8], dtype=torch.int32)
    expert_kernels.add_weight_gradients(torch.zeros(1, hidden, width), rows, _zeros(8, width), ends)


def _zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)
