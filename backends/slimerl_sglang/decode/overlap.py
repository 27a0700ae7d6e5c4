"""Lets a kernel start while the one before it runs, by CUDA's programmatic dependent launch.

A kernel that is launched with `launch_pdl` starts once every program of the kernel before it has ended or
called `gdc_launch_dependents`. Until it calls `gdc_wait`, it must write nothing, and may read only what no
running kernel writes, such as weights. It must also wait before it ends, since the next kernel waits for it
alone.
"""

import functools

import torch
import triton
import triton.language as tl

PREFETCH = tl.constexpr("cp.async.bulk.prefetch.L2.global [$1], $2; // $0 is unused")


@functools.cache
def overlaps(device: torch.device) -> bool:
    """Tell whether a kernel can start while the one before it runs."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def prefetch(pointers: tl.tensor, size: tl.tensor) -> None:
    """Start to bring `size` bytes from each pointer into the L2 cache. Both must be multiples of 16."""
    tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [pointers, size], tl.int32, is_pure=False, pack=1)
