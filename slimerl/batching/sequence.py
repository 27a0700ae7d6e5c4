"""What the trainer knows of a sample."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Sequence:
    index: int  # in the rollout
    group: int
    trajectory: int
    tokens: np.ndarray  # [length]
    targets: np.ndarray  # [loss tokens]: their places in `tokens`, ascending
    response_length: int
    weight: float = 0.0  # of each loss token in its step's loss
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # each [loss tokens]: advantages, ...
    routes: np.ndarray | None = None  # [length - 1, layers, top_k]: the engine's experts

    def inputs(self, whole: bool = False) -> np.ndarray:
        """The tokens to run: by default only those that some loss token is predicted from."""
        return self.tokens if whole else self.tokens[: self.targets[-1] if len(self.targets) else 0]

    @property
    def response_targets(self) -> np.ndarray:
        """The loss tokens' places in the response."""
        return self.targets - (len(self.tokens) - self.response_length)


type MicroBatch = list[Sequence]
