"""Runs the device's side of a round: lays out each pass's rows, and keeps the draws that count after it.

The host fixes how many rows there are, so that it never waits for the device. The device assigns the rows
to requests. A request with n cached tokens gets rows of the lengths n + 1, n + 2 and so on, all on its cache
slots. A request that has ended, or has gained all that a round may give, gets one row of padding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimerl_sglang.speculation.chances import Regression, take_step
from slimerl_sglang.speculation.drafter import Drafter
from slimerl_sglang.speculation.states import AUTHOR, CONTEXT, END, STATE, block_on, is_stop
from slimerl_sglang.speculation.table import LEVELS, TEXT, WIDTH, Lookup, guess

QUOTA = tl.constexpr(16)  # the most tokens that a request gains in a round
FEWEST_ROWS = 1024  # `_deal` is compiled for at least this many, so a growing batch does not recompile it


class Round:
    """The tensors of one round. Each pass calls `deal`, runs the model on the rows, and calls `accept`."""

    def __init__(
        self, drafter: Drafter, slots: Tensor, lengths: Tensor, cache_table: Tensor, rows: int
    ) -> None:
        self._drafter = drafter
        self._slots = slots
        self._cache_table = cache_table  # SGLang's: the cache slot of each position of each request slot
        self._requests = len(slots)
        self._rows = rows
        self._block = block_on(slots.device)
        self._passes = 0
        take_step(drafter.table.regression)  # once a round, since the host pays for each launch

        # For each request, over the whole round.
        self.lengths = lengths.clone()  # of its cached tokens, which are all but its last
        self.gained = torch.zeros_like(lengths)
        self.passes = torch.zeros_like(lengths)  # how many passes it ran in
        self.tokens = lengths.new_zeros(self._requests, QUOTA.value)
        self.log_probs = torch.zeros_like(self.tokens, dtype=torch.float32)
        self.sources = torch.zeros_like(self.tokens)  # each token's row, counted through all passes

        # For each request, in one pass.
        self.levels = lengths.new_empty(self._requests, WIDTH.value, dtype=torch.int32)
        self._text = lengths.new_empty(self._requests, TEXT.value)  # its last tokens, and then its drafts
        self._running, self._firsts, self._counts = _vectors(lengths, 3, self._requests)
        self._positions, self._authors = _vectors(lengths, 2, self._requests * WIDTH.value)

        # For each row, in one pass. Its owner is its request's index, and its length counts its own key.
        self.fed, self.owners, self.row_slots, self.row_lengths, self.cache_slots = _vectors(lengths, 5, rows)

    def deal(self, width: int) -> None:
        """Propose up to `width - 1` drafts for each request, and give the spare rows to the likeliest."""
        _propose[(triton.cdiv(self._requests, self._block),)](
            lookup=self._drafter.table.lookup,
            regression=self._drafter.table.regression,
            states=self._drafter.states,
            slots=self._slots,
            lengths=self.lengths,
            gained=self.gained,
            text=self._text,
            levels=self.levels,
            running=self._running,
            requests=self._requests,
            width=width,
            block=self._block,
            num_warps=1,
        )
        _deal[(1,)](
            text=self._text,
            levels=self.levels,
            running=self._running,
            slots=self._slots,
            lengths=self.lengths,
            cache_table=self._cache_table,
            stride=self._cache_table.stride(0),
            fed=self.fed,
            owners=self.owners,
            row_slots=self.row_slots,
            row_lengths=self.row_lengths,
            cache_slots=self.cache_slots,
            firsts=self._firsts,
            counts=self._counts,
            requests=self._requests,
            rows=self._rows,
            size=max(triton.next_power_of_2(self._rows), FEWEST_ROWS),
            num_warps=16,
        )

    def accept(self, drawn: Tensor, log_probs: Tensor | None) -> None:
        """Keep each request's draws while they equal its drafts, and one more. Let the table count them."""
        _accept[(triton.cdiv(self._requests, self._block),)](
            firsts=self._firsts,
            counts=self._counts,
            slots=self._slots,
            drawn=drawn,
            drawn_log_probs=log_probs,
            text=self._text,
            states=self._drafter.states,
            lengths=self.lengths,
            gained=self.gained,
            passes=self.passes,
            tokens=self.tokens,
            log_probs=self.log_probs,
            sources=self.sources,
            positions=self._positions,
            authors=self._authors,
            requests=self._requests,
            earlier_rows=self._passes * self._rows,
            block=self._block,
            num_warps=1,
        )
        self._drafter.table.learn(
            self._text, positions=self._positions, authors=self._authors, is_prompt=False
        )
        self._passes += 1


def _vectors(like: Tensor, count: int, length: int) -> tuple[Tensor, ...]:
    """Return `count` vectors from one allocation. Each is 16-byte aligned, or Triton would recompile."""
    return like.new_empty(count, length + length % 2)[:, :length].unbind()


@triton.jit(do_not_specialize=["requests", "width"])
def _propose(
    lookup: Lookup,
    regression: Regression,
    states: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    gained: tl.tensor,
    text: tl.tensor,
    levels: tl.tensor,  # each row's chance to be needed; 0 for the first row, and for a row with no draft
    running: tl.tensor,
    requests: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Extend each text by its likeliest token, again and again, and multiply the chances along the way.

    No draft is a stop token or leads past the cap, so only a request's last token in a round can end it.
    """
    request = tl.program_id(0) * block + tl.arange(0, block)
    live = request < requests
    columns = tl.arange(0, TEXT)[None, :]
    steps = tl.arange(0, WIDTH)[None, :]
    at = states + tl.load(slots + request, live, 0) * STATE
    state = tl.load(at[:, None] + tl.arange(0, STATE)[None, :])
    tokens = tl.load(at[:, None] + columns, columns < CONTEXT, 0)
    authors = tl.load(at + AUTHOR)
    to_the_cap = tl.load(at + END) - tl.load(lengths + request, live, 0) - 1
    room = tl.minimum(to_the_cap, QUOTA - tl.load(gained + request, live, 0))
    is_running = live & (room > 0) & ~is_stop(state, tl.load(at + CONTEXT - 1))

    chance = is_running.to(tl.float32)
    row_levels = tl.zeros([block, WIDTH], tl.int32)
    step = 1
    while (step < width) & (tl.max(chance) > 0):
        end = CONTEXT + step - 1
        draft, its_chance = guess(lookup, regression, tokens, end, authors, chance > 0)
        chance = tl.where((step < room) & ~is_stop(state, draft), chance * its_chance, 0.0)
        tokens = tl.where(columns == end, draft[:, None], tokens)
        row_levels = tl.where(steps == step, tl.ceil(chance * LEVELS).to(tl.int32)[:, None], row_levels)
        step += 1
    tl.store(text + request[:, None] * TEXT + columns, tokens, live[:, None])
    tl.store(levels + request[:, None] * WIDTH + steps, row_levels, live[:, None])
    tl.store(running + request, is_running.to(tl.int64), live)


@triton.jit(do_not_specialize=["requests", "rows"])
def _deal(
    text: tl.tensor,
    levels: tl.tensor,
    running: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    cache_table: tl.tensor,
    stride: tl.tensor,
    fed: tl.tensor,
    owners: tl.tensor,
    row_slots: tl.tensor,
    row_lengths: tl.tensor,
    cache_slots: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    requests: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
) -> None:
    """One program deals all rows. Levels fall along a request's drafts, so its first drafts get rows."""
    index = tl.arange(0, size)
    live = index < requests
    level = tl.load(levels + index[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], live[:, None], 0)

    # Find the lowest level above which all drafts fit. Those at that level share the rest, in order.
    spare = rows - requests
    low = tl.where(spare > 0, 0, LEVELS)
    high = tl.full([], LEVELS, tl.int32)
    while low < high:
        middle = (low + high) // 2
        fits = tl.sum(tl.sum((level > middle).to(tl.int32), 1)) <= spare
        high = tl.where(fits, middle, high)
        low = tl.where(fits, low, middle + 1)
    above = tl.sum((level > low).to(tl.int32), 1)
    tied = tl.sum(((level == low) & (level > 0)).to(tl.int32), 1)
    left = spare - tl.sum(above) - (tl.cumsum(tied, 0) - tied)
    count = tl.where(live, 1 + above + tl.minimum(tl.maximum(left, 0), tied), 0)
    first = tl.cumsum(count, 0) - count
    count = tl.where(tl.load(running + index, live, 0) > 0, count, 0)
    tl.store(firsts + index, first, live)
    tl.store(counts + index, count, live)

    # Every row starts as padding, for which SGLang keeps request slot 0 and cache slot 0.
    is_row = index < rows
    tl.store(fed + index, 0, is_row)
    tl.store(owners + index, 0, is_row)
    tl.store(row_slots + index, 0, is_row)
    tl.store(row_lengths + index, 1, is_row)
    tl.store(cache_slots + index, 0, is_row)
    tl.debug_barrier()

    slot = tl.load(slots + index, live, 0)
    length = tl.load(lengths + index, live, 0)
    for step in range(tl.max(count).to(tl.int32)):
        sent = step < count
        row = first + step
        tl.store(fed + row, tl.load(text + index * TEXT + CONTEXT - 1 + step, sent, 0), sent)
        tl.store(owners + row, index, sent)
        tl.store(row_slots + row, slot, sent)
        tl.store(row_lengths + row, length + step + 1, sent)
        tl.store(cache_slots + row, tl.load(cache_table + slot * stride + length + step, sent, 0), sent)


@triton.jit(do_not_specialize=["requests", "earlier_rows"])
def _accept(
    firsts: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    drawn: tl.tensor,
    drawn_log_probs: tl.tensor,
    text: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    gained: tl.tensor,
    passes: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    sources: tl.tensor,
    positions: tl.tensor,  # of each kept token in the flattened text, or -1
    authors: tl.tensor,
    requests: tl.tensor,
    earlier_rows: tl.tensor,
    block: tl.constexpr,
) -> None:
    request = tl.program_id(0) * block + tl.arange(0, block)
    live = request < requests
    steps = tl.arange(0, WIDTH)[None, :]
    count = tl.load(counts + request, live, 0)
    ran = count > 0
    rows = tl.load(firsts + request, live, 0)[:, None] + steps
    draws = tl.load(drawn + rows, steps < count[:, None], 0).to(tl.int64)
    start = request * TEXT + CONTEXT  # of the drafts in the text
    drafts = tl.load(text + start[:, None] + steps, steps < count[:, None] - 1, -1)
    gain = tl.where(ran, tl.min(tl.where(draws == drafts, WIDTH, steps), 1) + 1, 0)
    kept = steps < gain[:, None]

    # The text already holds all kept tokens but the last.
    last = tl.sum(tl.where(steps == gain[:, None] - 1, draws, 0), 1)
    columns = tl.arange(0, CONTEXT)[None, :]
    tail = tl.load(text + (start + gain - CONTEXT)[:, None] + columns, ran[:, None], 0)
    tail = tl.where(columns < CONTEXT - 1, tail, last[:, None])
    state = states + tl.load(slots + request, live, 0) * STATE
    before = tl.load(gained + request, live, 0)
    length = tl.load(lengths + request, live, 0)
    earlier_passes = tl.load(passes + request, live, 0)
    tl.debug_barrier()  # what follows writes over what was read

    cells = request[:, None] * QUOTA + before[:, None] + steps
    tl.store(tokens + cells, draws, kept)
    tl.store(sources + cells, earlier_rows + rows, kept)
    if drawn_log_probs is not None:
        tl.store(log_probs + cells, tl.load(drawn_log_probs + rows, kept, 0.0), kept)
    tl.store(gained + request, before + gain, ran)
    tl.store(lengths + request, length + gain, ran)
    tl.store(passes + request, earlier_passes + 1, ran)
    tl.store(state[:, None] + columns, tail, ran[:, None])
    tl.store(text + start + gain - 1, last, ran)
    to_learn = request[:, None] * WIDTH + steps
    tl.store(positions + to_learn, tl.where(kept, start[:, None] + steps, -1), live[:, None])
    tl.store(authors + to_learn, tl.load(state + AUTHOR)[:, None], live[:, None])
