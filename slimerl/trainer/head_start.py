"""What the trainer has done of a step before its rollout is whole.

The loss is divided by the step's trajectories or tokens, which are known only at the end. So the groups that
come early are weighed by a guess, and their gradient is scaled once the real number is known.
"""

import asyncio
from dataclasses import dataclass, field, replace

from slimerl.trainer.meter import PassMeter
from slimerl.types.batch import RolloutBatch
from slimerl.types.trainer import PassResult


@dataclass
class HeadStart:
    rollout_id: int
    normalizer: int  # the guess
    meter: PassMeter
    groups: set[int] = field(default_factory=set)  # whose gradient is accumulated
    result: PassResult = field(default_factory=PassResult)  # of their passes

    def __post_init__(self) -> None:
        self._waiting, self._changed, self._closed = RolloutBatch(), asyncio.Event(), False

    def add(self, part: RolloutBatch) -> None:
        """The rollout's batch will number these sequences anew, so we take twins that share their columns."""
        self._waiting.extend(replace(part, sequences=[replace(each) for each in part.sequences]))
        self._changed.set()

    def close(self) -> None:
        """The rollout is whole, and the groups that still wait belong to the step's last pass."""
        self._closed = True
        self._changed.set()

    async def next_groups(self) -> RolloutBatch | None:
        """All that have finished since the last call. So the busier the trainer, the fuller its passes."""
        while not (self._waiting.sequences or self._closed):
            self._changed.clear()
            await self._changed.wait()
        batch, self._waiting = self._waiting, RolloutBatch()
        return None if self._closed else replace(batch, rollout_id=self.rollout_id)
