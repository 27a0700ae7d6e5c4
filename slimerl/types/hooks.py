"""The points at which a run calls the user's code. compat/ wraps plug-ins into these at launch."""

from argparse import Namespace
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from slimerl.types.batch import Metrics, MicroBatch, RolloutBatch
from slimerl.types.sample import Group, Sample
from slimerl.types.trainer import Role, Step

type EvalResults = dict[str, list[Group]]  # by the name of the set
type FinalRewards = tuple[list[Sample], Sequence[Any], Sequence[Any]]  # those to train; raw and final rewards


class Generate(Protocol):
    async def __call__(self, path: str, sample: Sample, sampling: dict[str, Any], evaluation: bool) -> Group:
        """Runs the generate function at `path`, and returns the pieces of its trajectory."""


class GroupFilter(Protocol):
    async def __call__(self, group: Group, needed: bool) -> str | None:
        """The reason to drop a scored group, if any. `needed` says that more would have to be drawn."""


@dataclass(frozen=True)
class Hooks:
    """Those of the driver. Each is None unless the user has named a function for it."""

    args: Namespace  # a reward's first argument
    load: Callable[[str], Any]  # imports a function by its path, in a reward's worker process too
    generate: Generate
    filter_group: GroupFilter | None
    review_groups: Callable[[list[Group], list[Group], Any], Awaitable[None]] | None  # kept, scored, source
    rollout: Callable[[int, Any], Awaitable[tuple[list[Group], Metrics]]] | None  # gets the data source
    evaluate: Callable[[int, Any], Awaitable[tuple[EvalResults, Metrics]]] | None
    log_rollout: Callable[[int, list[Sample], Metrics, float], bool] | None  # True replaces our metrics
    log_evaluation: Callable[[int, EvalResults, Metrics], bool] | None
    final_rewards: Callable[[list[Sample]], FinalRewards] | None
    edit_batch: Callable[[RolloutBatch, Any], None] | None  # also gets the rewards after the baseline
    weights_written: Callable[[Path, list[str]], None] | None  # a version's folder, and the engines' URLs


class RankHooks(Protocol):
    """Those of each trainer rank. A loss returns its sums by metric name, with "loss" among them."""

    def start(self) -> None: ...

    def before_score(self, role: Role, network: Any) -> None: ...

    def before_step(self, step: Step, network: Any, optimizer: Any, scheduler: Any) -> None: ...

    def policy_loss(
        self, step: Step, batch: MicroBatch, log_probs: Any, entropy: Any, inputs: Any, /
    ) -> Any: ...

    def custom_loss(self, step: Step, batch: MicroBatch, logits: Any) -> Any: ...
