"""Decides whether an engine speculates from a table of its own text, and how large its graphs are then."""

from dataclasses import dataclass
from typing import Literal

from slimerl.config.architecture import Architecture
from slimerl.config.engine_groups import EngineGroup
from slimerl.config.flags import Flags
from slimerl.plan.cuda_graphs import most_requests
from slimerl.plan.engine_split import engine_split
from slimerl.plan.hardware import GIB, Node
from slimerl.plan.mode import Mode
from slimerl.plan.plan import Device
from slimerl.plan.server_flags import DETERMINISTIC, decode_flags, whole_number
from slimerl.types.engine import SPECULATE, SPECULATE_ALWAYS
from slimerl.types.errors import UsageError

ROWS_A_REQUEST = 4  # a request's mean rows in a decode step; further drafts are too seldom accepted
MOST_ROWS = 1024
MOST_ROWS_ON_A_SMALL_CARD = 512  # each row of the largest graph keeps a row of logits
SMALL_CARD = 60 * GIB
# Our attention kernel reads keys for 16 query heads at once, and two rows of a request must fit in those 16.
MOST_HEADS_PER_KV = 8
# With these, SGLang lays out a decode step in a way of its own.
OTHER_LAYOUTS = (
    "speculative-algorithm",
    "enable-dp-attention",
    "moe-a2a-backend",
    "moe-dense-tp-size",
    "enable-mixed-chunk",
    "enable-two-batch-overlap",
    "dcp-size",
    "decode-context-parallel-size",
)


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """What --speculate asks of one engine, and all that may stand in its way."""

    choice: Literal["auto", "always", "off"]
    model: Architecture
    device: Device
    ranks: int
    user_flags: Flags
    decode_kernels: bool
    deterministic: bool = False

    def flags(self) -> Flags:
        """Return the flag that makes the engine speculate, or none. Refuse `always` where it cannot work."""
        obstacle = self._obstacle()
        if self.choice == "always":
            if obstacle:
                raise UsageError(f"--speculate always cannot work: {obstacle}")
            return {SPECULATE_ALWAYS: ()}
        if self.choice == "auto" and self.device == "cuda" and not obstacle:
            return {SPECULATE: ()}
        return {}

    def rows(self, requests: int, node: Node) -> int:
        """Return the most rows of a decode step, if the engine has up to `requests` at once."""
        if not self.flags():
            return requests
        is_small = node.gpu_memory is not None and node.gpu_memory < SMALL_CARD
        most = MOST_ROWS_ON_A_SMALL_CARD if is_small else MOST_ROWS
        return max(requests, min(ROWS_A_REQUEST * requests, most))

    def _obstacle(self) -> str | None:
        if self.deterministic or self.user_flags.keys() & DETERMINISTIC:
            return "a deterministic run cannot let a request's rows depend on the other requests"
        for name in OTHER_LAYOUTS:
            if name in self.user_flags:
                return f"it does not go with --sglang-{name}"
        if whole_number(self.user_flags, "page-size") not in (None, 1):
            return "it needs a --sglang-page-size of 1"
        if obstacle := _obstacle_in(self.model, self.ranks):
            return obstacle
        if self.device == "cuda" and not self._has_our_attention():
            return "this engine does not decode with our attention, so each draft would read all keys again"
        return None

    def _has_our_attention(self) -> bool:
        ours = decode_flags(self.user_flags, self.device, self.model) if self.decode_kernels else {}
        name = "decode-attention-backend"
        return name in ours and (ours | self.user_flags)[name] == ours[name]


def speculation_of(mode: Mode, group: EngineGroup) -> Speculation:
    """Return the speculation of this group's engines."""
    return Speculation(
        choice=mode.config.engine.speculate,
        model=group.frozen.architecture if group.frozen else mode.model,
        device=mode.device,
        ranks=group.per_engine,
        user_flags=group.flags,
        decode_kernels=not mode.config.engine.disable_decode_kernels,
        deterministic=mode.config.model.deterministic,
    )


def most_rows(mode: Mode, group: EngineGroup) -> int:
    """Return the most rows of a decode step of this group's engines: their requests, and any drafts."""
    requests = most_requests(mode, engine_split(group.flags, group.per_engine))
    return speculation_of(mode, group).rows(requests, mode.hardware.largest)


def _obstacle_in(model: Architecture, ranks: int) -> str | None:
    if model.recurrent:
        kind = "Mamba-2" if model.mamba else "a delta net"
        return f"{kind} has one state for a request, which its drafts would all change"
    if model.vision:
        return "this model's positions follow its images, which only the host knows"
    has_windows = model.sliding_window and not model.quirks.engine_ignores_window
    if model.latent or has_windows:
        return "with latent attention or sliding windows, each draft would read all keys again"
    if model.heads // max(model.kv_heads, ranks) > MOST_HEADS_PER_KV:
        return f"more than {MOST_HEADS_PER_KV} query heads share a key-value head, which leaves no room"
    return None
