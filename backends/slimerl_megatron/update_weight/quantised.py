"""Quantises each gathered bucket for engines that hold their projections in FP8, scaled by block."""

import math
import re
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from slimerl.plan.plan import FP8_BLOCK
from slimerl.types.trainer import Portion, TensorInfo
from slimerl_megatron.device import synchronize
from slimerl_megatron.update_weight.buckets import Buckets, FlatBuckets, PortionBuckets
from slimerl_megatron.update_weight.rounding import round_unbiased

# w1 to w3 are MiniMax-M2's experts. A draft's eh_proj or input_proj is never quantised.
PROJECTION = re.compile(r"((?<!\.eh)(?<!\.input)_proj|_proj_with_mqa|\.w[123])\.weight$")
SCALES = "_scale_inv"  # despite that name, a block is multiplied by its scale
LARGEST = torch.finfo(torch.float8_e4m3fn).max


class QuantisedBuckets(FlatBuckets):
    """The buckets of `plain`, with each projection in FP8 and its scales beside it."""

    def __init__(self, plain: Buckets | PortionBuckets) -> None:
        self.plain = plain
        # The widest types first, so that each tensor is aligned: SGLang allows no padding.
        contents = [sorted(_as_sent(bucket), key=_element_size, reverse=True) for bucket in plain.contents]
        super().__init__(contents, plain.device)
        self.count = plain.count

    def in_portions(self, portions: Sequence[Portion | None]) -> "QuantisedBuckets":
        assert isinstance(self.plain, Buckets)
        return QuantisedBuckets(self.plain.in_portions(portions))

    @torch.no_grad()
    def gather(self, bucket: int, to: Collection[int] | None = None) -> None:
        self.plain.gather(bucket, to)
        if bucket >= len(self.contents) or (to is not None and dist.get_rank() not in to):
            return
        sent = self.tensors(bucket)
        for name, tensor in self.plain.tensors(bucket).items():
            if name + SCALES in sent:
                tensor, scales = _scaled_by_block(tensor)
                sent[name + SCALES].copy_(scales)
                # Weights that were stored in FP8 lie on its grid, where rounding to the nearest value would
                # undo an adapter's small change. Other weights lie anywhere, so that rounding has no bias.
                if name in self.plain.holdings.merged_into_fp8:
                    whole = tuple(slice(0, size) for size in tensor.shape)
                    tensor = round_unbiased(tensor.clamp(-LARGEST, LARGEST), sent[name].dtype, name, whole)
            sent[name].copy_(tensor)
        synchronize(self.device)

    def release(self, reusable: bool = True) -> None:
        self.plain.release()
        super().release(reusable)


def _element_size(tensor: TensorInfo) -> int:
    _, _, dtype = tensor
    return getattr(torch, dtype).itemsize


def _as_sent(tensors: list[TensorInfo]) -> Iterator[TensorInfo]:
    """Yield the tensors as an engine gets them: a projection becomes its scales and its FP8 values."""
    for name, shape, dtype in tensors:
        if PROJECTION.search(name):
            yield name + SCALES, tuple(math.ceil(size / FP8_BLOCK) for size in shape), "float32"
            dtype = "float8_e4m3fn"
        yield name, shape, dtype


def _scaled_by_block(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight scaled into FP8's range, and each block's scale. The last blocks may be partial."""
    rows, columns = weight.shape
    blocks = pad(weight, (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
    blocks = blocks.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    scales = (blocks.abs().amax((1, 3), keepdim=True).float() / LARGEST).clamp(min=2**-100)
    scaled = (blocks / scales).flatten(2).flatten(0, 1)
    return scaled[:rows, :columns], scales[:, 0, :, 0]
