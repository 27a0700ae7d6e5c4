"""What slimerl knows of its training backend, which it loads by name, and how it calls the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from slimerl.types.batch import MicroBatch, Shares
from slimerl.types.delta import DeltaPart

TRAINER = "slimerl_megatron.trainer:MegatronTrainer"  # a TrainerRank, built from a TrainerSetup
MTP_KEYS = "mtp_layer."  # how the keys of a trained multi-token prediction layer begin in a checkpoint
CONVERTER = "slimerl_megatron.conversion:convert"  # exports the policy of a TrainerSetup, on one rank

type Role = Literal["policy", "reference", "teacher", "critic"]
type Part = Literal["weights", "optimizer"]
type TensorInfo = tuple[str, tuple[int, ...], str]  # Hugging Face name, shape and dtype


@dataclass(frozen=True)
class Step:
    """One optimizer step, to which a pass belongs."""

    rollout_id: int
    index: int  # in the rollout
    number: int  # in the run
    normalizer: int  # what its summed loss is divided by
    probe: bool = False  # a pass that only checks an engine's weights, or evaluates


@dataclass
class PassResult:
    """What a pass returns. Only one rank of each DP replica fills `outputs` and `sums`, so they add up."""

    outputs: dict[int, np.ndarray] = field(default_factory=dict)  # log-probs or values, by sequence
    sums: dict[str, float] = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)  # the largest value over the ranks counts

    def add(self, other: "PassResult") -> "PassResult":
        """Merge another result into this one, and return this one."""
        self.outputs |= other.outputs
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + value
        for name, value in other.stats.items():
            self.stats[name] = max(self.stats.get(name, value), value)
        return self


@dataclass(frozen=True)
class Portion:
    """What a rank of an engine loads: one of `count` equal runs of each layer's experts, and all else."""

    index: int = 0
    count: int = 1

    def has(self, expert: int, experts: int) -> bool:
        """Tell whether the portion has this expert, of a layer that has `experts`."""
        return expert * self.count // experts == self.index


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """How the part of a tensor's gradient that one rank optimises differs from the expected values."""

    elements: int
    squared_difference: float  # summed over the elements, as is the next
    squared_expected: float


@dataclass(frozen=True, kw_only=True)
class LinkSpeed:
    """The speed that one rank saw in one of its groups."""

    name: str
    operation: str
    ranks: tuple[int, ...]
    bytes_per_second: float


@dataclass(frozen=True, kw_only=True)
class SendProgress:
    """How far a rank has got with a weight update. The first two fields are the same on all ranks."""

    gathered: int  # buckets
    finished: bool
    late: list[str]  # the outlets for which this rank is waiting
    errors: dict[str, str]  # of its outlets that have failed


class TrainerRank(Protocol):
    """One process of the trainer. All ranks get each call together, unless a method says otherwise."""

    def data_parallel_rank(self) -> int: ...

    def score(self, role: Role, step: Step, batches: list[MicroBatch]) -> PassResult:
        """Run a forward pass, and return the log-prob or the value of each loss token."""

    def begin(self, role: Role, step: Step) -> None:
        """Start an optimizer step, with gradients of zero."""

    def accumulate(self, role: Role, step: Step, batches: list[MicroBatch]) -> PassResult:
        """Add these micro-batches' gradients. A step may make any number of such calls."""

    def scale_gradients(self, role: Role, factor: float) -> None:
        """Multiply the gradients that are accumulated so far."""

    def step(self, role: Role, step: Step) -> PassResult:
        """Sum the gradients over the ranks, and move the weights."""

    def first_gradient(self) -> dict[str, np.ndarray]:
        """On a lone rank, after its first step: return that step's gradient, by Hugging Face name."""

    def compare_gradient(self, expected: dict[str, np.ndarray]) -> dict[str, Deviation]:
        """After the first step: compare its gradient with what `first_gradient` returned on a lone rank."""

    def measure_links(self, rounds: list[tuple[str, list[list[int]]]]) -> list[LinkSpeed]:
        """Time the layout's groups, each round of named further groups, and copies to and from the host."""

    def refresh_reference(self) -> None:
        """Copy the policy's weights into the reference."""

    def offload(self, parts: list[Part]) -> None:
        """Give back the device's spare memory, and offload these parts to the host."""

    def onload(self, parts: list[Part]) -> None:
        """Bring these parts back to the device."""

    def save(self, folder: Path) -> None:
        """Start a save, and return once the state may change again. `finish_save` waits for the files."""

    def finish_save(self, wait: bool) -> bool:
        """Return whether all files of the last save are written."""

    def export(self, folder: Path) -> bool:
        """Write the policy in Hugging Face format. Return whether this rank shares the folder with rank 0."""

    def start_export(self, folder: Path) -> bool:
        """Do as `export` does, but return once the weights may change again."""

    def export_is_finished(self) -> bool:
        """On rank 0: return whether the export that was started is in place. Raise if it has failed."""

    def buckets(self) -> list[list[TensorInfo]]:
        """Return the tensors of each bucket of a weight update."""

    def choose_receivers(self, portions: list[Portion | None]) -> int:
        """Start an update in which each rank gets only its portion, if any. Return the number of buckets."""

    def stage(self, bucket: int, share_as: int | None) -> str | None:
        """Gather a bucket, while the one before it stays valid.

        With `share_as`, return a handle for a process that knows this rank's device by that index. There
        is none if this rank's portion has fewer buckets.
        """

    def copy_staged(self, bucket: int) -> str:
        """On one rank: return a handle that holds a staged bucket's bytes, and so serves any process."""

    def unstage(self) -> None:
        """End an update, and release the buffers of its buckets."""

    def open_broadcast(self, name: str, address: str, receivers: int, shared: bool) -> int:
        """On one rank: open a broadcast group as an outlet, and return the port at which engines join it."""

    def open_pipe(self, name: str | None, share_as: int | None) -> str | None:
        """Open an outlet of that name, if any, to the engine on this rank's device. Return its address."""

    def send_buckets(self, outlets: list[str]) -> SendProgress:
        """Go on gathering the update's buckets, and send each through those of the outlets that we have.

        It returns early if an engine keeps any rank waiting, and after a few seconds in any case.
        """

    def close_outlets(self, names: list[str]) -> None:
        """On any rank: close those of the outlets that it has."""

    def make_delta(self) -> list[DeltaPart]:
        """Return this rank's parts of what changed since the last call. The first call finds none."""

    def choose_delta(self, parts: list[DeltaPart]) -> None:
        """Let updates send these parts in place of the model's buckets. With none, go back to the model."""

    def write_delta(self, folder: Path) -> None:
        """Write a file for each part of the delta."""


type Method[*Args, Result] = Callable[[TrainerRank, *Args], Result]


class Ranks(Protocol):
    """The typed proxy for the trainer's ranks, as in `await ranks.all(TrainerRank.save, folder)`."""

    async def load(self, setup: Any) -> None:
        """Build each rank from a TrainerSetup."""

    async def all[*Args, R](self, method: Method[*Args, R], *args: *Args) -> list[R]: ...

    async def each[*Args, R](self, method: Method[*Args, R], args: Sequence[tuple[*Args]]) -> list[R]: ...

    async def one[*Args, R](self, rank: int, method: Method[*Args, R], *args: *Args) -> R: ...

    async def run(
        self, method: Method[Role, Step, list[MicroBatch], PassResult], role: Role, step: Step, shares: Shares
    ) -> PassResult:
        """Give each rank the share of its DP replica, and add up the results."""

    def address(self, rank: int) -> str: ...
