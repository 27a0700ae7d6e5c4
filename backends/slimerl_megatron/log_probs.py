"""The output layer, for loss tokens only and a chunk at a time: no [tokens, vocabulary] tensor exists."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slimerl.types.batch import SamplingMasks
from slimerl_megatron.device import add_product, fused, upload

NEVER = -1e9  # a logit. It is finite, since it is multiplied by its probability of 0

# The loss's gradients for a chunk's log-probs and entropies, given the chunk and those.
type Upstream = Callable[[slice, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Head:
    weight: Tensor  # this TP rank's rows
    vocab: int
    temperature: float | Tensor  # for all labels, or [labels]
    chunk: int
    masks: SamplingMasks | None = None  # by label

    @torch.no_grad()
    def __call__(
        self, hidden: Tensor, rows: Tensor, labels: Tensor, upstream: Upstream | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Log-probs and entropies of `labels`, as predicted from `hidden[rows]`.

        With `upstream`, each chunk's backward pass runs while its logits exist. The weight's gradient is
        accumulated, and this rank's share of the gradient of `hidden` is returned.
        """
        group = parallel_state.get_tensor_model_parallel_group()
        first = group.rank() * len(self.weight)
        weight = self.weight[: self.vocab - first]  # without the padding
        log_probs, entropy = hidden.new_empty(2, len(rows), dtype=torch.float32)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32) if upstream else None
        scales = 1 / self.temperature
        for start in range(0, len(rows), self.chunk):
            part = slice(start, start + self.chunk)
            states, targets = hidden[rows[part]], labels[part] - first
            logits = states @ weight.T
            if self.masks:
                _truncate(logits, self.masks, part, first)
            scale = scales[part, None] if isinstance(scales, Tensor) else scales
            norm, mean, picked = _combine(_statistics(logits, targets, scale=scale), group)
            log_probs[part], entropy[part] = picked - norm, norm - mean
            if upstream and grad_hidden is not None:
                grads = (grad.clone() for grad in upstream(part, log_probs[part], entropy[part]))
                _to_gradient(logits, targets, norm, mean, *grads, scale=scale)
                grad_hidden.index_add_(0, rows[part], (logits @ weight).float())
                if self.weight.requires_grad:
                    add_product(self.weight.main_grad[: len(weight)], logits.T, states)  # type: ignore[attr-defined]
            del logits
        return log_probs, entropy, grad_hidden


def _truncate(logits: Tensor, masks: SamplingMasks, part: slice, first: int) -> None:
    """Leaves a probability only to the tokens that the engine could draw. `first` is this rank's first id."""
    sizes = masks.sizes[part]
    ids = masks.ids[masks.sizes[: part.start].sum() :][: sizes.sum()] - first
    here = (ids >= 0) & (ids < logits.shape[1])
    kept = tuple(upload(x[here], logits.device) for x in (np.repeat(np.arange(len(sizes)), sizes), ids))
    values = logits[kept]
    logits.index_fill_(0, upload(np.flatnonzero(sizes), logits.device), NEVER)[kept] = values


@fused
def _statistics(logits: Tensor, targets: Tensor, *, scale: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Over this rank's vocabulary: the log of the sum, the expected logit, and the target's logit or 0."""
    scaled = logits.float() * scale
    top = scaled.amax(-1, keepdim=True)
    shifted = scaled - top
    weights = shifted.exp()
    total = weights.sum(-1)
    here = (targets >= 0) & (targets < logits.shape[1])
    picked = (logits.gather(1, (targets * here)[:, None]).float() * scale)[:, 0]
    return top[:, 0] + total.log(), top[:, 0] + (weights * shifted).sum(-1) / total, picked * here


def _combine(local: tuple[Tensor, Tensor, Tensor], group: dist.ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    if group.size() == 1:
        return local
    mine = torch.stack(local)
    ranks = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(ranks, mine, group)
    norms, means, picked = torch.stack(ranks, 1)
    return norms.logsumexp(0), (norms.softmax(0) * means).sum(0), picked.sum(0)


@fused
def _to_gradient(
    logits: Tensor,
    targets: Tensor,
    norm: Tensor,
    mean: Tensor,
    of_log_prob: Tensor,
    of_entropy: Tensor,
    *,
    scale: float | Tensor,
) -> None:
    """Overwrites the logits with their gradient."""
    scaled = logits.float() * scale
    probs = (scaled - norm[:, None]).exp()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    spread = probs * (of_log_prob[:, None] + of_entropy[:, None] * (scaled - mean[:, None]))
    logits.copy_((is_target * of_log_prob[:, None] - spread) * scale)
