"""Runs the output layer on loss tokens only, a chunk at a time, so that the full logits never exist."""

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


@dataclass(frozen=True, kw_only=True)
class TokenGradients:
    """The gradients of a loss by some tokens' log-probs and entropies. Each is [tokens]."""

    log_probs: Tensor
    entropy: Tensor

    def take(self, index: Tensor | slice) -> "TokenGradients":
        return TokenGradients(log_probs=self.log_probs[index], entropy=self.entropy[index])


type ChunkGradients = Callable[[slice, Tensor, Tensor], TokenGradients]
"""Returns the loss's gradients for a chunk, given its place among the labels, its log-probs and entropies."""


@dataclass(frozen=True, kw_only=True)
class Scored:
    """The output layer's results for some labels."""

    log_probs: Tensor  # [labels]
    entropy: Tensor  # [labels]
    grad_hidden: Tensor | None  # [tokens, hidden]: this rank's share, if there was a backward pass


@dataclass(frozen=True, kw_only=True)
class Head:
    """This TP rank's part of the output layer."""

    weight: Tensor  # [this rank's ids, hidden]
    vocab: int
    temperature: float | Tensor  # for all labels, or [labels]
    chunk_size: int
    cap: float | None = None  # of the logits
    masks: SamplingMasks | None = None  # by label

    @torch.no_grad()
    def __call__(
        self, hidden: Tensor, rows: Tensor, labels: Tensor, gradients: ChunkGradients | None = None
    ) -> Scored:
        """Score `labels`, as predicted from `hidden[rows]`.

        With `gradients`, each chunk's backward pass runs while its logits exist, and adds to the gradient
        of the weight.
        """
        group = parallel_state.get_tensor_model_parallel_group()
        first_id = group.rank() * len(self.weight)
        weight = self.weight[: self.vocab - first_id]  # without the padding
        log_probs = hidden.new_empty(len(rows), dtype=torch.float32)
        entropy = torch.empty_like(log_probs)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32) if gradients else None
        scales = 1 / self.temperature
        for start in range(0, len(rows), self.chunk_size):
            chunk = slice(start, start + self.chunk_size)
            states = hidden[rows[chunk]]
            targets = labels[chunk] - first_id
            logits = states @ weight.T
            if self.masks:
                _truncate(logits, self.masks, chunk, first_id)
            scale = scales[chunk, None] if isinstance(scales, Tensor) else scales
            norm, mean, picked = _over_all_ranks(
                _statistics(logits, targets, scale=scale, cap=self.cap), group
            )
            log_probs[chunk] = picked - norm
            entropy[chunk] = norm - mean
            if gradients and grad_hidden is not None:
                upstream = gradients(chunk, log_probs[chunk], entropy[chunk])
                # A slice or a broadcast would make the kernel compile again for its layout.
                of_log_prob = upstream.log_probs.clone()
                of_entropy = upstream.entropy.clone()
                _to_gradient(logits, targets, norm, mean, of_log_prob, of_entropy, scale=scale, cap=self.cap)
                grad_hidden.index_add_(0, rows[chunk], (logits @ weight).float())
                if self.weight.requires_grad:
                    add_product(self.weight.main_grad[: len(weight)], logits.T, states)  # type: ignore[attr-defined]
            del logits  # before the next chunk's are made
        return Scored(log_probs=log_probs, entropy=entropy, grad_hidden=grad_hidden)


def _truncate(logits: Tensor, masks: SamplingMasks, chunk: slice, first_id: int) -> None:
    """Leave a probability only to the tokens that the engine could draw. A row with no mask keeps all."""
    sizes = masks.sizes[chunk]
    start = masks.sizes[: chunk.start].sum()
    ids = masks.ids[start : start + sizes.sum()] - first_id
    rows = np.repeat(np.arange(len(sizes)), sizes)
    on_this_rank = (ids >= 0) & (ids < logits.shape[1])
    kept_rows = upload(rows[on_this_rank], logits.device)
    kept_ids = upload(ids[on_this_rank], logits.device)

    kept_logits = logits[kept_rows, kept_ids]
    logits.index_fill_(0, upload(np.flatnonzero(sizes), logits.device), NEVER)
    logits[kept_rows, kept_ids] = kept_logits


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Return the logits in fp32, each bent to stay within the cap. Those that a mask left out stay out."""
    wide = logits.float()
    if cap is None:
        return wide
    return torch.where(wide < NEVER / 2, wide, cap * (wide / cap).tanh())


@fused
def _statistics(
    logits: Tensor, targets: Tensor, *, scale: float | Tensor, cap: float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return, over this rank's ids, the log-sum-exp, the expected logit, and the target's logit or 0."""
    scaled = capped(logits, cap) * scale
    top = scaled.amax(-1, keepdim=True)
    shifted = scaled - top
    weights = shifted.exp()
    total = weights.sum(-1)
    here = (targets >= 0) & (targets < logits.shape[1])
    picked = (capped(logits.gather(1, (targets * here)[:, None]), cap) * scale)[:, 0]
    norm = top[:, 0] + total.log()
    mean = top[:, 0] + (weights * shifted).sum(-1) / total
    return norm, mean, picked * here


def _over_all_ranks(
    local: tuple[Tensor, Tensor, Tensor], group: dist.ProcessGroup
) -> tuple[Tensor, Tensor, Tensor]:
    """Combine the TP ranks' results of `_statistics` into those of the whole vocabulary."""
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
    cap: float | None = None,
) -> None:
    """Overwrite the logits with their gradient."""
    scaled = capped(logits, cap) * scale
    probs = (scaled - norm[:, None]).exp()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    spread = probs * (of_log_prob[:, None] + of_entropy[:, None] * (scaled - mean[:, None]))
    gradient = (is_target * of_log_prob[:, None] - spread) * scale
    if cap is not None:
        gradient = gradient * (1 - (logits.float() / cap).tanh().square())
    logits.copy_(gradient)
