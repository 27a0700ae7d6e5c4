"""How far the kernels of delta nets and Mamba-2 are from plain torch in fp32. On a GPU they take bf16."""

import numpy as np
import torch

from slimerl.batching.chunks import cut_into_chunks, cut_into_stretches, find_ancestors
from slimerl.batching.tree import build_tree
from tests.trainer.backward import distance


def forest(scale=1):
    """Forks at a chunk's end, inside one and one node apart, a sample that ends midway, and a lone token."""
    rng = np.random.default_rng(0)

    def tokens(count):
        return rng.integers(10, 1000, count)

    prompt = tokens(64 * scale)
    turn = np.r_[prompt, 1, tokens(70 * scale)]
    rows = [np.r_[turn, 1, 1, tokens(5)], np.r_[turn, 1, 2], np.r_[turn, 2, tokens(9 * scale)], turn[:-30]]
    rows += [np.r_[prompt, 2, tokens(3)], np.array([3]), np.r_[4, tokens(20 * scale)]]
    return build_tree(rows, share=True, multiple=8)


def one_sample(length):
    return build_tree([np.arange(length)], share=True, multiple=128)


def convolution(tree, heads, dim, length, device):
    """Return the distances of the output, and of the gradients of the input and of the kernel."""
    from slimerl_megatron.device import upload_tables
    from slimerl_megatron.layers.convolution import FusedConvolution, plain_convolution

    nodes = len(tree.tokens)
    width = heads * dim
    wide, kernel, grad = _randoms(device, (nodes, 2 * width + 32), (width, 4), (nodes, heads, dim))
    ancestors = upload_tables(find_ancestors(tree, 3), torch.device(device))
    inputs = [_rounded(wide)[:, width : 2 * width], _rounded(kernel)]
    ours = _results(lambda *x: FusedConvolution.apply(*x, ancestors, dim, length), inputs, grad)
    exact = _results(lambda *x: plain_convolution(*x, ancestors, dim, length), _widened(inputs), grad)
    return list(map(distance, ours, exact))


def biased_convolution(tree, heads, dim, device):
    """Return the distances of the output, and of the gradients of the input, the kernel and the bias."""
    from slimerl_megatron.device import upload_tables
    from slimerl_megatron.layers.convolution import FusedConvolution, plain_convolution

    nodes = len(tree.tokens)
    width = heads * dim
    shapes = [(nodes, 2 * width + 32), (width, 4), (width,), (nodes, heads, dim)]
    wide, kernel, bias, grad = _randoms(device, *shapes)
    ancestors = upload_tables(find_ancestors(tree, 3), torch.device(device))
    inputs = [_rounded(wide)[:, width : 2 * width], _rounded(kernel), _rounded(bias)]

    def by(convolve):
        return lambda x, kernel, bias: convolve(x, kernel, ancestors, dim, None, bias)

    ours = _results(by(FusedConvolution.apply), inputs, grad)
    exact = _results(by(plain_convolution), _widened(inputs), grad)
    return list(map(distance, ours, exact))


def rule(tree, key_heads, heads, key_dim, value_dim, device, rates=(0.002, 0.3), alike=1.0):
    """Return the distances of the output, and of the gradients of q, k, v, the strengths and the decays.

    The heads forget at rates between the two given. `alike` is the size of what all keys have in common.
    """
    from slimerl_megatron.device import upload_tables
    from slimerl_megatron.layers.chunk_tiles import CHUNK
    from slimerl_megatron.layers.delta_rule import delta_rule

    nodes = len(tree.tokens)
    used = tree.used
    shapes = [(nodes, key_heads, key_dim)] * 2 + [(nodes, heads, value_dim)] * 2 + [(nodes, heads)] * 2
    query, key, value, grad, strength, decay = _randoms(device, *shapes)
    rate = torch.from_numpy(np.geomspace(*rates, heads)).to(decay)
    unit_query = torch.nn.functional.normalize(query, dim=-1)
    unit_key = torch.nn.functional.normalize(key + alike * key[0], dim=-1)
    inputs = [*map(_rounded, (unit_query, unit_key, value)), (2 * strength).sigmoid(), -rate * decay.exp()]

    def by(cut):
        order = upload_tables(cut(tree, CHUNK), torch.device(device))
        names = ("query", "key", "value", "strength", "log_decay")
        return lambda *x: delta_rule(**dict(zip(names, x, strict=True)), order=order)[:used]

    ours = _results(by(cut_into_stretches), inputs, grad[:used])
    exact = _results(by(cut_into_chunks), _widened(inputs), grad[:used])
    return list(map(distance, ours, exact))


def scan(tree, groups, heads, key_dim, value_dim, device, rates=(0.002, 0.3)):
    """Return the distances of Mamba-2's output, and of the gradients of q, k, v, steps, decays and skips."""
    from slimerl_megatron.device import upload_tables
    from slimerl_megatron.layers import mamba_scan
    from slimerl_megatron.layers.chunk_tiles import CHUNK

    nodes = len(tree.tokens)
    used = tree.used
    shapes = [(nodes, groups, key_dim)] * 2 + [(nodes, heads, value_dim)] * 2 + [(nodes, heads)] * 2
    query, key, value, grad, step, decay, skip = _randoms(device, *shapes, (heads,))
    rate = torch.from_numpy(np.geomspace(*rates, heads)).to(decay)
    inputs = [*map(_rounded, (query / key_dim**0.5, key, value)), step.sigmoid(), -rate * decay.exp(), skip]

    def by(cut):
        order = upload_tables(cut(tree, CHUNK), torch.device(device))
        names = ("query", "key", "value", "step", "log_decay", "skip")
        return lambda *x: mamba_scan.scan(**dict(zip(names, x, strict=True)), order=order)[:used]

    ours = _results(by(cut_into_stretches), inputs, grad[:used])
    exact = _results(by(cut_into_chunks), _widened(inputs), grad[:used])
    return list(map(distance, ours, exact))


def _randoms(device, *shapes):
    seeded = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=seeded, device=device) for shape in shapes]


def _rounded(x):
    return x.bfloat16() if x.is_cuda else x


def _widened(inputs):
    return [x.float() for x in inputs]


def _results(function, inputs, grad):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, _rounded(grad).to(output.dtype))]
