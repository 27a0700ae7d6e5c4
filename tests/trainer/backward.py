"""How far the backward kernels are from autograd in fp32. On a GPU their inputs are in bf16."""

from functools import partial

import torch


def distance(ours, exact):
    return float((ours.float() - exact.detach()).norm() / exact.detach().norm())


def norm_and_swiglu(rows, width, device):
    from slimerl_megatron.layers import linear
    from slimerl_megatron.layers.backward_kernels import norm_backward, swiglu_backward

    grad, x, weight, wide = _randoms(device, (rows, width), (rows, width), (width,), (rows, 2 * width))
    ours = *norm_backward(grad, x, weight, 0.1), *swiglu_backward(grad, wide)
    exact = _gradients(lambda *inputs: linear.rms_norm(*inputs, 0.1), [x, weight], [grad])
    exact += _gradients(linear._swiglu.__wrapped__, [wide], [grad])
    return list(map(distance, ours, exact))


def gelu(rows, width, device):
    """Return the distances of a dense MLP's results and of an expert's, where both gate by GELU."""
    from slimerl_megatron.layers import backward_kernels, expert_kernels, experts, linear

    grad, wide, probs = _randoms(device, (rows, width), (rows, 2 * width), (rows,))
    ours = [*backward_kernels.swiglu_backward(grad, wide, gelu=True)]
    ours += expert_kernels.weighted_swiglu_backward(grad, wide, probs.float(), gelu=True)
    exact = _gradients(partial(linear._swiglu.__wrapped__, gelu=True), [wide], [grad])
    exact += _gradients(partial(experts._weighted_swiglu.__wrapped__, gelu=True), [wide, probs], [grad])
    return list(map(distance, ours, exact))


def capped_logits(rows, vocab, device):
    """Return the distances of the log-probs and of the logits' gradient, under a cap and a temperature."""
    from slimerl_megatron import log_probs

    logits, upstream = _randoms(device, (rows, vocab), (2, rows))
    logits *= 20
    targets = logits.argmax(-1)
    of_log_prob, of_entropy = upstream.float()

    def plain(logits):
        distribution = torch.distributions.Categorical(logits=30 * (logits / 30).tanh() / 0.8)
        return distribution.log_prob(targets), distribution.entropy()

    gradient, (exact, _) = _gradients(plain, [logits.clone()], [of_log_prob, of_entropy])
    settings = {"scale": 1 / 0.8, "cap": 30.0}
    with torch.no_grad():
        norm, mean, picked = log_probs._statistics(logits, targets, **settings)
        log_probs._to_gradient(
            logits, targets, norm, mean, of_log_prob.clone(), of_entropy.clone(), **settings
        )
    return [distance(picked - norm, exact), distance(logits, gradient)]


def heads(rows, groups, per_kv, dim, device):
    from slimerl_megatron.layers.attention import _split_heads
    from slimerl_megatron.layers.backward_kernels import heads_backward

    shapes = [(rows, groups, per_kv + 2, dim), (2, dim), (2, rows, dim // 2)]
    shapes += [(rows, count, dim) for count in (groups * per_kv, groups, groups)]
    x, weights, rope, *grads = _randoms(device, *shapes)

    def split(x, norms):
        return _split_heads.__wrapped__(x, *rope, norms=tuple(norms), eps=0.1, gated=False, interleaved=False)

    ours = heads_backward(grads, x, *rope.float(), weights, 0.1)
    return list(map(distance, ours, _gradients(split, [x, weights], grads)))


def experts(counts, hidden, width, device):
    """Return the distances of the sums of rows, the weighted SwiGLU's results and a weight's gradient."""
    from slimerl_megatron.layers import expert_kernels
    from slimerl_megatron.layers.experts import _weighted_swiglu

    rows = sum(counts)
    shapes = (rows, hidden), (rows, width), (rows, 2 * width), (rows,), (len(counts), width, hidden)
    x, grad, wide, probs, before = _randoms(device, *shapes)
    places = torch.randperm(rows, generator=torch.Generator().manual_seed(0)).view(-1, 2).to(device)
    places[0, 1] = -1  # an expert on another rank
    total = before.float().clone()
    expert_kernels.add_weight_gradients(total, grad, x, torch.tensor(counts).cumsum(0).int().to(device))
    ours = [expert_kernels.sum_rows(x, places)]
    ours += [*expert_kernels.weighted_swiglu_backward(grad, wide, probs.float()), total]

    by_expert = zip(grad.float().split(counts), x.float().split(counts), strict=True)
    sums = (x.float()[places] * (places >= 0)[..., None]).sum(1)
    exact = [sums, *_gradients(_weighted_swiglu.__wrapped__, [wide, probs], [grad])]
    exact.append(before + torch.stack([its_grad.T @ its_x for its_grad, its_x in by_expert]))
    return list(map(distance, ours, exact))


def _randoms(device, *shapes):
    seeded = torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return [torch.randn(shape, generator=seeded).to(device, dtype) for shape in shapes]


def _gradients(function, inputs, upstream):
    """The outputs follow them."""
    outputs = function(*(inputs := [x.float().detach().requires_grad_() for x in inputs]))
    return [*torch.autograd.grad(outputs, inputs, [x.float() for x in upstream]), outputs]
