"""Describes each running request to the device, as one row of integers at the request's slot in SGLang."""

import zlib
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

CONTEXT = tl.constexpr(8)  # a state begins with the request's last tokens
AUTHOR = tl.constexpr(8)  # the column of two hashes: of its id, and below that of its prompt
END = tl.constexpr(9)  # the column of its length limit, which counts the prompt
STOPS = tl.constexpr(10)  # the first column of its stop tokens
STATE = tl.constexpr(16)  # columns
MOST_STOPS = STATE.value - STOPS.value
NO_TOKEN = -1
GROUP_BITS = 31
GROUP_MASK = 2**GROUP_BITS - 1  # of an author. Requests with one prompt are a group


def state_of(request: Any) -> NDArray[np.int64]:
    """Return the state of one of SGLang's requests, without the last token, which its prefill is drawing."""
    state = np.full(STATE.value, NO_TOKEN)
    known = CONTEXT.value - 1
    tail = [*request.origin_input_ids[-known:], *request.output_ids[-known:]][-known:]
    state[known - len(tail) : known] = tail
    group = zlib.crc32(np.asarray(request.origin_input_ids, dtype=np.int64).tobytes()) & GROUP_MASK
    state[AUTHOR.value] = zlib.crc32(request.rid.encode()) << GROUP_BITS | group
    state[END.value] = len(request.origin_input_ids) + request.sampling_params.max_new_tokens
    stops = _stop_tokens(request)[:MOST_STOPS]
    state[STOPS.value : STOPS.value + len(stops)] = stops
    return state


def may_stop_unseen(request: Any) -> bool:
    """Tell whether a request can end at a token that its state does not show."""
    sampling = request.sampling_params
    return bool(sampling.stop_strs or sampling.stop_regex_strs) or len(_stop_tokens(request)) > MOST_STOPS


def _stop_tokens(request: Any) -> list[int]:
    """Return the tokens at which SGLang ends a request. A wrong extra token would make the request hang."""
    sampling = request.sampling_params
    if sampling.ignore_eos:
        return []
    tokens = {*(request.eos_token_ids or ()), *(sampling.stop_token_ids or ())}
    if (tokenizer := request.tokenizer) is not None:
        tokens |= {tokenizer.eos_token_id, *(tokenizer.additional_stop_token_ids or ())}
    return sorted(token for token in tokens if token is not None and 0 <= token < 2**31)


def block_on(device: torch.device) -> int:
    """Return how many requests or tokens a program takes. The interpreter runs its programs in turn."""
    return 2 if device.type == "cuda" else 64


@triton.jit
def is_stop(state: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Tell, for each state in a tile, whether its entry of `tokens` is one of its stop tokens."""
    in_stops = tl.arange(0, STATE)[None, :] >= STOPS
    return tl.max((in_stops & (state == tokens[:, None])).to(tl.int32), 1) > 0
