"""All that slimerl knows of its two backends. They import slimerl; it reaches them by name."""

from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from slimerl.batching.sequence import MicroBatch
from slimerl.config.options import Config
from slimerl.config.plan import Plan

TRAINER = "slimerl_megatron.rank:Rank"
SERVER = "slimerl_sglang.server"  # a module to run, with SGLang's flags, that answers SGLang's routes
KEY_VARIABLE = "SLIMERL_ENGINE_KEY"  # if set, the server refuses every call that lacks this key

type Role = Literal["policy", "reference", "teacher", "critic"]
type Part = Literal["weights", "optimizer"]
type TensorInfo = tuple[str, tuple[int, ...]]  # Hugging Face name and shape


@dataclass(frozen=True)
class TrainerSetup:
    config: Config
    plan: Plan
    args: Namespace  # for plug-ins
    run_dir: Path
    hf_folder: Path
    weights: dict[Role, Path]  # a Hugging Face folder or a Megatron checkpoint for each model
    resumed: frozenset[Role]  # those whose folder is our own checkpoint, with their optimizer's state
    total_steps: int
    end_token: int | None = None  # that SFT ends each turn with, and at which an export must stop


@dataclass(frozen=True)
class Step:
    rollout_id: int
    index: int  # in the rollout
    number: int  # in the run
    normalizer: int
    probe: bool = False  # a pass that only checks an engine's weights


@dataclass
class PassResult:
    """`outputs` and `sums` come from one rank of each DP replica, so that they add up."""

    outputs: dict[int, np.ndarray] = field(default_factory=dict)  # log-probs or values, by sequence
    sums: dict[str, float] = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)  # of which the largest over the ranks counts

    def add(self, other: "PassResult") -> "PassResult":
        self.outputs |= other.outputs
        self.sums |= {name: self.sums.get(name, 0) + value for name, value in other.sums.items()}
        self.stats |= {name: max(self.stats.get(name, value), value) for name, value in other.stats.items()}
        return self


class TrainerRank(Protocol):
    """One process of the trainer. torch.distributed is set up; unless it says so, all ranks get each call."""

    def __init__(self, setup: TrainerSetup) -> None: ...

    def data_parallel_rank(self) -> int: ...

    def score(self, role: Role, step: Step, batches: list[MicroBatch]) -> PassResult:
        """A forward pass."""

    def train(self, role: Role, step: Step, batches: list[MicroBatch]) -> PassResult:
        """One optimizer step."""

    def refresh_reference(self) -> None: ...

    def sleep(self, parts: list[Part]) -> None:
        """Give back the device's spare memory, and park these parts on the host."""

    def wake(self, parts: list[Part]) -> None: ...

    def save(self, folder: Path) -> None:
        """Returns once the state may change again. `finish_save` waits for the files."""

    def finish_save(self, wait: bool) -> bool: ...

    def export(self, folder: Path) -> None: ...

    def buckets(self) -> list[list[TensorInfo]]: ...

    def stage(self, bucket: int, share_as: int | None) -> str | None:
        """Gather a bucket; the one before it stays valid. Returns a handle for a process that knows this
        rank's device by the index `share_as`."""

    def unstage(self) -> None: ...

    def open_link(self, name: str, address: str, receivers: int) -> int:
        """On one rank: start a broadcast group, and return the port at which an engine joins it."""

    def send(self, name: str, bucket: int) -> None:
        """On that rank: start to broadcast a staged bucket."""

    def drop_link(self, name: str) -> None: ...
