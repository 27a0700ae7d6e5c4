"""The kernels of a decode step of few rows, against plain torch in fp32 on either device.

Each function returns relative errors.
"""

import torch

from tests.trainer.backward import distance

EPSILON = 1e-6


def normal(*shape, device):
    return torch.randn(shape, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)


def rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight.float(), EPSILON)


def mlp(rows, hidden, width, device):
    """A norm, both products and the next norm. On a GPU they run in a graph, whose weights change."""
    from slimerl_sglang.decode.between import add_and_norm
    from slimerl_sglang.decode.products import partial_products, swiglu_product

    torch.manual_seed(0)
    x = normal(rows, hidden, device=device)
    norm = normal(hidden, device=device)
    gate_up = normal(2 * width, hidden, device=device) / hidden**0.5
    down = normal(hidden, width, device=device) / width**0.5

    def step():
        residual = torch.ones(rows, hidden, device=device)
        normed = add_and_norm(x[None], residual, norm, EPSILON)
        parts = partial_products(swiglu_product(normed, gate_up), down)
        return add_and_norm(parts, residual, norm, EPSILON), residual

    results = step()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step()
        for tensor in (x, norm, gate_up, down):
            tensor.copy_(tensor.flip(0))
        graph.replay()
    residual = 1 + x.float()
    gate, up = (rms_norm(residual, norm) @ gate_up.float().T).chunk(2, 1)
    residual += (torch.nn.functional.silu(gate) * up) @ down.float().T
    return list(map(distance, results, (rms_norm(residual, norm), residual)))


def heads(per_kv, size, normed, device):
    """The queries, keys and values, and all of the cache. Heads that have no norms have a bias."""
    from slimerl_sglang.decode.between import Cache, HeadNorms, finish_heads

    torch.manual_seed(0)
    counts = [2 * per_kv, 2, 2]
    parts = torch.randn(3, 4, sum(counts) * size, device=device)
    bias = None if normed else normal(parts.shape[2], device=device)
    weights = normal(2, size, device=device)
    norms = HeadNorms(query=weights[0], key=weights[1], epsilon=EPSILON) if normed else None
    rotations = torch.randn(50, size, device=device)
    positions = torch.tensor([49, 0, 7, 7], device=device)
    slots = torch.tensor([5, 1, 8, 2], device=device)
    held = normal(2, 9, 2, size, device=device)
    expected_cache = held.float().clone()
    output = finish_heads(
        parts,
        bias=bias,
        norms=norms,
        rotations=rotations,
        positions=positions,
        kv_heads=2,
        dtype=held.dtype,
        cache=Cache(keys=held[0], values=held[1], slots=slots),
    )

    def rotated(x):
        cos, sin = rotations[positions, None].chunk(2, -1)
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    total = parts.sum(0) if normed else parts.sum(0) + bias
    q, k, v = total.view(4, -1, size).split(counts, 1)
    if normed:
        q = rms_norm(q, norms.query)
        k = rms_norm(k, norms.key)
    expected_cache[:, slots] = torch.stack([rotated(k), v])
    expected = torch.cat([rotated(q), rotated(k), v], 1).flatten(1)
    return [distance(output, expected), distance(held, expected_cache)]
